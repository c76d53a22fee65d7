#pragma once

#include <span>
#include <vector>

#include "runtime/models/blocks/specs.h"

namespace lockstep {

/// ALiBi's slopes for the heads `own`, of a model with `heads` in all.
std::vector<float> alibi_slopes(int heads, Range own);

/// T5's bias as `ScoreOptions::relative_bias` wants it, with a radius of `max_distance`.
/// `buckets` is the stored table, [buckets, heads], of this rank's heads.
std::vector<float> relative_bias(const RelativeBiasSpec& spec, std::span<const float> buckets,
                                 bool both_ways);

}  // namespace lockstep
