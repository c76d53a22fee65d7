#pragma once

#include "core/range.h"
#include "kernels/attention_args.h"

namespace lockstep {

/// The MLP is dealt out, and its down projection summed, in units of this many columns. Results
/// depend on the value, so it is part of the number format.
inline constexpr int kMlpUnit = 128;
inline constexpr int kVocabularyUnit = 64;

/// One rank's share of `total`, dealt in whole units as evenly as possible. The last unit may be
/// short, and a share may be empty. No share is larger than rank 0's.
Range deal(int total, int unit, int rank, int ranks);

/// The attention heads of one layer, over all ranks.
struct AttentionShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

/// What one rank holds. It has the KV heads that its query heads use, so ranks may overlap in them.
struct HeadShard {
  Range query_heads;
  Range kv_heads;
  HeadLayout layout;
};

/// Throws if there are more ranks than query heads.
HeadShard shard_heads(const AttentionShape& shape, int rank, int ranks);

}  // namespace lockstep
