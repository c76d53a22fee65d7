#pragma once

// The families with DeepSeek's latent attention, and what they share.

#include "runtime/models/families/experts.h"

namespace lockstep::families {

struct LatentDefaults {
  LlamaDefaults sizes;
  DeepSeekDefaults experts;
  int query_rank = 1536;
  int plain_dim = 128;
  int value_dim = 128;
  bool indexed = false;  ///< The family goes on to `add_indexers`.
};

/// Llama's stack, with latent attention and DeepSeek's experts.
ModelSpec like_deepseek(const FamilyInput& input, const LatentDefaults& defaults);
/// Gives every layer an indexer. The two arguments are the family's defaults.
void add_indexers(const Config& config, int heads, bool adjacent_pairs, ModelSpec& spec);

}  // namespace lockstep::families
