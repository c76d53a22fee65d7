#include <array>

#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/mlp_and_experts_spec.h"

namespace lockstep {
namespace {

class MlpAndExperts final : public Block {
 public:
  MlpAndExperts(const MlpAndExpertsSpec& spec, BlockSite site) : Block(site) {
    const Shard& shard = site.shard;
    sums_ = reserve(shard.partial_type, 2 * int64_t{shard.max_tokens}, site.hidden_size, 1);
    running_ = reserve(DType::float32, shard.max_tokens, site.hidden_size);
    total_ = reserve(shard.activation_type, shard.max_tokens, site.hidden_size);
    site.scratch_taken = needs_.scratch_bytes;
    parts_[0] = {make_block(spec.mlp, site), site.full(spec.mlp.post_norm)};
    parts_[1] = {make_block(spec.experts, site), site.full(spec.experts.post_norm)};
    for (const Part& part : parts_) {
      needs_.add(part.block->needs());
      needs_.weight_bytes += site.hidden_size * sizeof(float);
    }
  }

  void load(const WeightLoader& loader) override {
    for (Part& part : parts_) {
      part.block->load(loader);
      part.norm = load_norm(loader, site_.norm, part.norm_name, site_.hidden_size);
    }
  }

  Rows mix(const BlockStep& /*step*/, const Rows& normed) const override { return normed; }

  // The two sums follow each other, so that one all-reduce serves both.
  void project(const BlockStep& step, const Rows& normed, const Rows& /*sum*/,
               bool /*accumulates*/) const override {
    const int count = normed.count;
    const auto sum_of = [&](int index) {
      Rows sum = sums_.first(step, count);
      sum.data = static_cast<std::byte*>(sum.data) + index * count * pitch_of(sum);
      return sum;
    };
    for (const int index : {0, 1}) {
      const Block& block = *parts_[index].block;
      block.project(step, block.mix(step, normed), sum_of(index), false);
    }
    all_reduce({step.backend, step.ranks}, sums_.first(step, 2 * count));
    for (const int index : {0, 1}) {
      step.backend.add_norm({.update = sum_of(index),
                             .residual = running_.first(step, count),
                             .first = index == 0,
                             .epsilon = site_.norm.epsilon,
                             .out = total_.first(step, count),
                             .update_weight = parts_[index].norm.get()});
    }
  }

  std::optional<Rows> total(const BlockStep& step, int count) const override {
    return total_.first(step, count);
  }

 private:
  struct Part {
    std::unique_ptr<Block> block;
    std::string norm_name;
    DeviceVector norm;
  };

  std::array<Part, 2> parts_;
  ScratchRows sums_;
  ScratchRows running_;
  ScratchRows total_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MlpAndExpertsSpec& spec, const BlockSite& site) {
  return std::make_unique<MlpAndExperts>(spec, site);
}

}  // namespace lockstep
