#pragma once

#include "kernels/latent_kernels.h"
#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/latent_attention_spec.h"

namespace lockstep {

/// Of the norms inside latent attention and its indexer, whatever the config says of the others.
inline constexpr float kLatentEpsilon = 1e-6F;

/// What a sparse latent attention has that a dense one lacks. Every rank holds the whole indexer,
/// and makes the same choice, which it leaves in the workspace's `carried`.
class IndexedBlock : public Block {
 public:
  void load(const WeightLoader& loader) override;

 protected:
  /// Declares the cache of the latents, and after it any of the indexer's own.
  IndexedBlock(const LatentAttentionSpec& spec, const BlockSite& site);

  /// Caches the tokens' keys for the indexer, and narrows `attention` to those that it chooses.
  void choose_keys(const BlockStep& step, const Rows& normed, const Rows& query_latent,
                   AttendArgs& attention) const;

  const LatentAttentionSpec& spec_;

 private:
  bool has_weights() const { return spec_.indexer.limit > 0 && !spec_.indexer.shared; }
  void cache_keys(const BlockStep& step, const Rows& normed) const;
  Rows make_queries(const BlockStep& step, const Rows& query_latent) const;

  Linear query_;
  Linear key_;
  Linear head_weights_;
  DeviceVector key_norm_;
  DeviceVector key_bias_;
  ScratchRows queries_;
  ScratchRows weights_;
  ScratchRows scores_;
};

}  // namespace lockstep
