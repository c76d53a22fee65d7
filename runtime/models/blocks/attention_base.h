#pragma once

#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/lora.h"

namespace lockstep {

/// What self-attention and cross-attention share: the rank's heads, their cache, and the output.
class AttentionBase : public Block {
 public:
  void load(const WeightLoader& loader) override;
  void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
               bool accumulates) const override {
    apply_partial_adapted(step, out_, mixed, sum, accumulates);
  }

  bool takes_any_rows() const override { return true; }

 protected:
  AttentionBase(const AttentionSpec& spec, const BlockSite& site);

  Projection of_queries(const std::string& name) const;
  Projection of_keys(const std::string& name) const;
  void declare_cache(CacheGroup positions);

  CacheView cache(const BlockStep& step) const;
  const GroupInput& group(const BlockStep& step) const {
    return step.input.groups[site_.in_encoder ? 0 : step.pool.group_of(site_.cache)];
  }
  /// `queries` may have more columns after the query heads. Any `rotation` comes first.
  Rows attend(const BlockStep& step, const Rows& queries, const CacheView& keys,
              const ScoreOptions& score,
              const std::optional<RotateAndCacheArgs>& rotation = {}) const;

  const AttentionSpec& spec_;
  HeadShard heads_;

 private:
  Linear out_;
  float key_scale_ = 1;
  float value_scale_ = 1;
};

}  // namespace lockstep
