#include <algorithm>

#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/experts_spec.h"

namespace lockstep {
namespace {

/// A shared expert with a gate runs as one more of the routed experts, which every token chooses.
/// One without is a plain MLP.
class Experts final : public Block {
 public:
  Experts(const ExpertsSpec& spec, const BlockSite& site)
      : Block(site),
        spec_(spec),
        size_(spec.latent_size > 0 ? spec.latent_size : site.hidden_size),
        per_token_(spec.active + (has_gate() ? 1 : 0)) {
    const Shard& shard = site.shard;
    name_experts();
    const ExpertDeal routed{spec.count, spec.width, shard.ranks};
    for (int expert = 0; expert < spec.count; ++expert)
      declare_expert(routed.columns(expert, shard.rank), 1.0 * spec.active / spec.count);
    if (has_gate()) declare_expert(deal(spec.shared.width, kMlpUnit, shard.rank, shard.ranks), 1);
    declare_router();
    reserve_scratch();
    if (spec.latent_size > 0) declare_latent();
    needs_.counters = spec.count;
    needs_.routes = spec.active;
    needs_.experts = {{{site.counter, spec.count}, spec.width}};
    // The stack may gather what `mix` gives by way of that memory.
    needs_.expanded_width = std::max(needs_.expanded_width, site.hidden_size);
    if (spec.shared.width == 0 || has_gate()) return;
    shared_ = make_block(spec.shared, site);
    needs_.add(shared_->needs());
  }

  void load(const WeightLoader& loader) override {
    load_router(loader);
    load_experts(loader);
    input_norm_ = load_norm(loader, site_.norm, site_.full(spec_.input_norm), site_.hidden_size);
    if (shared_) shared_->load(loader);
    if (spec_.latent_size == 0) return;
    to_latent_.load(loader);
    from_latent_.load(loader);
  }

  Rows mix(const BlockStep& /*step*/, const Rows& normed) const override { return normed; }

  void project(const BlockStep& step, const Rows& normed, const Rows& sum,
               bool accumulates) const override {
    route(step, own_input(step, normed, router_norm_));
    const Rows in = own_input(step, normed, input_norm_);
    if (spec_.latent_size > 0) {
      run_in_latent(step, in, sum, accumulates);
    } else {
      run(step, in, sum, accumulates);
    }
    if (shared_) shared_->project(step, shared_->mix(step, normed), sum, true);
  }

  bool takes_any_rows() const override {
    return spec_.latent_size == 0 && spec_.input_norm.empty() && spec_.router.input_scale.empty() &&
           !site_.shard.records_routes;
  }

 private:
  bool has_gate() const { return spec_.shared.width > 0 && !spec_.shared_gate.empty(); }
  bool gated() const { return !spec_.names.up.empty(); }

  void name_experts() {
    routed_ = {spec_.names, spec_.count, spec_.width, size_, spec_.bias};
    ExpertNames& names = routed_.names;
    for (std::string* name : {&names.prefix, &names.fused_in, &names.fused_down})
      *name = site_.full(*name);
    with_gate_ = {.width = spec_.shared.width, .size = size_, .alone = true};
    with_gate_.names.gate = site_.full(spec_.shared.gate);
    with_gate_.names.up = site_.full(spec_.shared.up);
    with_gate_.names.down = site_.full(spec_.shared.down);
  }

  const StoredExperts& stored(int expert) const {
    return expert < spec_.count ? routed_ : with_gate_;
  }

  /// The next expert. `use` is the share of the tokens that pass through it.
  void declare_expert(Range kept, double use) {
    const auto expert = static_cast<int>(columns_.size());
    columns_.push_back(kept);
    if (kept.count == 0) return;
    const WeightFormat& format = site_.shard.format;
    const ExpertSource source = stored(expert).plan(format, expert, kept);
    const int biases = spec_.bias ? source.in.outputs + (kept.first == 0 ? size_ : 0) : 0;
    const uint64_t bytes =
        format.bytes_of(source.in) + format.bytes_of(source.down) + biases * sizeof(float);
    needs_.weight_bytes += bytes;
    needs_.bytes_per_step += use * static_cast<double>(bytes);
    needs_.flops_per_token += 2 * use * size_ * (source.in.outputs + kept.count);
    needs_.mlp_width = std::max(needs_.mlp_width, kept.count);
  }

  void declare_router() {
    const RouterSpec& router = spec_.router;
    const std::string gate = has_gate() ? spec_.shared_gate : "";
    WeightSpec weight = site_.columns(
        {{router.name, spec_.count, {0, spec_.count}}, {gate, 1, {0, 1}}}, router.bias);
    weight.role = Role::plain;
    router_ = declare(std::move(weight));
    needs_.weight_bytes +=
        sizeof(float) *
        (spec_.count * (!router.choice_bias.empty() + !router.expert_scales.empty()) +
         site_.hidden_size * (!router.input_scale.empty() + !spec_.input_norm.empty()));
  }

  /// An array, as one row of 32-bit words for each item.
  template <typename T>
  ScratchRows reserve_array(int64_t count) {
    return reserve(DType::float32, count, sizeof(T) / sizeof(float), 1);
  }

  void reserve_scratch() {
    const Shard& shard = site_.shard;
    const int64_t choices = int64_t{shard.max_tokens} * per_token_;
    logits_ = reserve(DType::float32, shard.max_tokens, spec_.count + (has_gate() ? 1 : 0));
    choices_ = reserve_array<ExpertChoice>(choices);
    order_ = reserve_array<int32_t>(choices);
    tiles_ =
        reserve_array<ExpertTile>(ExpertTile::most(choices, static_cast<int>(columns_.size())));
    activated_ = reserve(shard.activation_type, choices, needs_.mlp_width);
    if (shard.partial_type != DType::float64)
      results_ = reserve(shard.partial_type, choices, size_);
    if (spec_.input_norm.empty() && spec_.router.input_scale.empty()) return;
    own_input_ = reserve(shard.activation_type, shard.max_tokens, site_.hidden_size);
  }

  void declare_latent() {
    const Shard& shard = site_.shard;
    own_latents_ = deal(size_, kMlpUnit, shard.rank, shard.ranks);
    to_latent_ = declare(site_.columns({{spec_.to_latent, size_, {0, size_}}}, false));
    from_latent_ = declare(site_.rows({spec_.from_latent, size_, own_latents_}, kMlpUnit));
    latent_sum_ = reserve(shard.partial_type, shard.max_tokens, size_, 1);
    latent_floats_ = reserve(DType::float32, shard.max_tokens, size_);
  }

  void load_router(const WeightLoader& loader) {
    const auto vector = [&](const std::string& name, int size, float gain) {
      if (name.empty()) return DeviceVector();
      std::vector<float> values = loader.floats(site_.full(name), {size}, {0, size});
      for (float& value : values) value *= gain;
      return loader.upload(values);
    };
    const RouterSpec& router = spec_.router;
    router_.load(loader);
    choice_bias_ = vector(router.choice_bias, spec_.count, 1);
    expert_scales_ = vector(router.expert_scales, spec_.count, 1);
    router_norm_ = vector(router.input_scale, site_.hidden_size, router.input_gain);
  }

  void load_experts(const WeightLoader& loader) {
    ExpertsSource source{.size = size_,
                         .gated = gated(),
                         .type = loader.backend().traits().weight_type,
                         .unit = kMlpUnit};
    for (const Range kept : columns_) source.widths.push_back(kept.count);
    source.open = [&](int expert) { return stored(expert).open(loader, expert, columns_[expert]); };
    weights_ = loader.backend().experts().pack(source);
  }

  /// The residual through a norm, if there is one. It lasts until the next call.
  Rows own_input(const BlockStep& step, const Rows& normed, const DeviceVector& norm) const {
    if (norm.get() == nullptr) return normed;
    Rows nothing = step.space.sum.first(normed.count);
    nothing.data = nullptr;
    const Rows out = own_input_.first(step, normed.count);
    step.backend.add_norm({.update = nothing,
                           .residual = step.space.residual.first(normed.count),
                           .weight = norm.get(),
                           .epsilon = site_.norm.epsilon,
                           .out = out});
    return out;
  }

  template <typename T>
  static T* array(const BlockStep& step, const ScratchRows& rows) {
    return static_cast<T*>(rows.first(step, 0).data);
  }

  void route(const BlockStep& step, const Rows& in) const {
    const Rows logits = logits_.first(step, in.count);
    router_.apply(step.backend, in, logits);
    // Only a step of decodes is ever padded.
    const SequenceBatch& batch = step.input.groups.front().batch;
    const bool decodes = batch.count == step.input.count && batch.max_query_len <= 1;
    const RouterSpec& router = spec_.router;
    step.backend.experts().route(
        {.logits = columns(logits, 0, spec_.count),
         .active = spec_.active,
         .sigmoid = router.sigmoid,
         .choice_bias = choice_bias_.get(),
         .groups = router.groups,
         .kept_groups = router.kept_groups,
         .groups_by_two = router.groups_by_two,
         .renormalise = router.renormalise,
         .scale = router.scale,
         .expert_scales = expert_scales_.get(),
         .shared_gate = has_gate(),
         .sequences = decodes ? batch.sequences : nullptr,
         .choices = array<ExpertChoice>(step, choices_),
         .counts = reinterpret_cast<uint32_t*>(step.space.counters.get()) + site_.counter});
    if (!step.space.routes) return;
    const Rows routes = step.space.routes->first(in.count);
    step.backend.copy_rows({.from = array<ExpertChoice>(step, choices_),
                            .from_pitch = per_token_ * sizeof(ExpertChoice),
                            .to = static_cast<ExpertChoice*>(routes.data) + site_.route,
                            .to_pitch = pitch_of(routes),
                            .count = in.count,
                            .bytes = spec_.active * sizeof(ExpertChoice)});
  }

  void run(const BlockStep& step, const Rows& in, const Rows& sum, bool accumulates) const {
    step.backend.experts().run({.in = in,
                                .weights = weights_.get(),
                                .choices = array<ExpertChoice>(step, choices_),
                                .per_token = per_token_,
                                .activation = spec_.activation,
                                .swiglu_limit = spec_.swiglu_limit,
                                .swiglu_alpha = spec_.swiglu_alpha,
                                .out = sum,
                                .accumulate = accumulates,
                                .order = array<int32_t>(step, order_),
                                .activated = activated_.first(step, in.count * per_token_),
                                .results = results_.first(step, in.count * per_token_),
                                .tiles = array<ExpertTile>(step, tiles_)});
  }

  /// The way back is a product of the experts' whole sum, so that takes an all-reduce of its own.
  void run_in_latent(const BlockStep& step, const Rows& in, const Rows& sum,
                     bool accumulates) const {
    const Rows latents = to_latent_.apply(step.backend, in, step.space.expanded);
    const Rows latent_sum = latent_sum_.first(step, in.count);
    run(step, latents, latent_sum, false);
    all_reduce({step.backend, step.ranks}, latent_sum);
    step.backend.add_norm({.update = latent_sum,
                           .residual = latent_floats_.first(step, in.count),
                           .first = true,
                           .out = latents});
    from_latent_.apply_partial(
        step.backend, columns(latents, own_latents_.first, own_latents_.count), sum, accumulates);
  }

  const ExpertsSpec& spec_;
  int size_;
  int per_token_;
  StoredExperts routed_;
  StoredExperts with_gate_;     ///< The shared expert, if it runs among those.
  std::vector<Range> columns_;  ///< This rank's, of each expert.
  Range own_latents_;

  Linear router_;
  DeviceVector choice_bias_;
  DeviceVector expert_scales_;
  DeviceVector router_norm_;
  DeviceVector input_norm_;
  std::unique_ptr<ExpertWeights> weights_;
  std::unique_ptr<Block> shared_;
  Linear to_latent_;
  Linear from_latent_;

  ScratchRows logits_;
  ScratchRows choices_;
  ScratchRows order_;
  ScratchRows tiles_;
  ScratchRows activated_;
  ScratchRows results_;
  ScratchRows own_input_;
  ScratchRows latent_sum_;
  ScratchRows latent_floats_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const BlockSite& site) {
  return std::make_unique<Experts>(spec, site);
}

}  // namespace lockstep
