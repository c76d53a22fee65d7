#include <cmath>

#include "runtime/models/blocks/block.h"

namespace lockstep {
namespace {

/// An MLP whose `up` is not a projection of its input, but of the token: the mean of a row of a
/// second embedding and a normalised projection of the first.
class LayerInput final : public Block {
 public:
  LayerInput(const LayerInputSpec& spec, const BlockSite& site)
      : Block(site),
        spec_(spec),
        own_(deal(spec.width, kMlpUnit, site.shard.rank, site.shard.ranks)) {
    const Shard& shard = site.shard;
    const Range layers_part{spec.layer * spec.width, spec.width};
    gate_ = declare(site.columns({{"per_layer_input_gate", spec.width, own_}}, false));
    out_ = declare(site.rows({"per_layer_projection", spec.width, own_}, kMlpUnit));
    // Every rank takes all of the layer's part, which the norm spans.
    projection_ = declare(
        {.segments = {{"model.per_layer_model_projection", spec.layers * spec.width, layers_part}},
         .inputs = site.hidden_size,
         .kept_inputs = {0, site.hidden_size}});
    table_spec_ = {
        .segments = {{"model.embed_tokens_per_layer", spec.vocab_size, {0, spec.vocab_size}}},
        .inputs = spec.layers * spec.width,
        .kept_inputs = {layers_part.first + own_.first, own_.count},
        .role = Role::embedding};
    needs_.weight_bytes += table_spec_.kept_bytes(shard.format) + spec.width * sizeof(float);
    needs_.all_tokens = needs_.token_ids = true;
    needs_.carried_bytes = size_of(shard.activation_type) * shard.max_tokens * site.hidden_size;
    looked_up_ = reserve(shard.partial_type, shard.max_tokens, own_.count);
    sum_ = reserve(DType::float32, shard.max_tokens, spec.width);
    input_ = reserve(shard.activation_type, shard.max_tokens, spec.width);
  }

  void load(const WeightLoader& loader) override {
    for (Linear* linear : {&gate_, &out_, &projection_}) linear->load(loader);
    table_ = loader.matrix(table_spec_);
    norm_ = load_norm(loader, site_.norm, "model.per_layer_projection_norm", spec_.width);
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    Backend& backend = step.backend;
    const int count = normed.count;
    const int hidden = site_.hidden_size;
    const Rows embeddings{step.space.carried.get(), normed.dtype, count, hidden, hidden};
    const Rows sum = sum_.first(step, count);
    // The projection is to be divided by sqrt(hidden) before its norm, which comes to this epsilon.
    backend.add_norm({.update = projection_.apply(backend, embeddings, step.space.expanded),
                      .residual = sum,
                      .first = true,
                      .epsilon = site_.norm.epsilon * static_cast<float>(hidden),
                      .out = input_.first(step, count),
                      .update_weight = norm_.get()});
    const Rows looked_up = looked_up_.first(step, count);
    backend.embed({.table = table_.get(),
                   .tokens = step.input.tokens,
                   .previous_tokens = step.input.previous_tokens,
                   .out = looked_up,
                   .scale = std::sqrt(static_cast<float>(spec_.width))});
    const Rows input = columns(input_.first(step, count), 0, own_.count);
    backend.add_norm({.update = looked_up,
                      .residual = columns(sum, own_.first, own_.count),
                      .out = input,
                      .residual_scale = std::sqrt(0.5F)});

    const Rows gated = step.space.mixed.first(count, own_.count);
    backend.activate(
        {spec_.activation, gate_.apply(backend, normed, step.space.expanded), input, gated});
    return gated;
  }

  void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
               bool accumulates) const override {
    out_.apply_partial(step.backend, mixed, sum, accumulates);
  }

 private:
  const LayerInputSpec& spec_;
  Range own_;
  Linear gate_;
  Linear out_;
  Linear projection_;
  WeightSpec table_spec_;
  std::unique_ptr<Matrix> table_;
  DeviceVector norm_;
  ScratchRows looked_up_;
  ScratchRows sum_;
  ScratchRows input_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LayerInputSpec& spec, const BlockSite& site) {
  return std::make_unique<LayerInput>(spec, site);
}

}  // namespace lockstep
