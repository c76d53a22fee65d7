#include "runtime/models/blocks/position_bias.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace lockstep {
namespace {

/// Short distances have a bucket each, and longer ones share buckets on a logarithmic scale. This
/// is in float32, as in training, since some distances fall exactly on a border.
int bucket_of(int distance, int buckets, int max_distance) {
  const int exact = buckets / 2;
  if (distance < exact) return distance;
  const float share = std::log(static_cast<float>(distance) / static_cast<float>(exact)) /
                      static_cast<float>(std::log(1.0 * max_distance / exact));
  return std::min(exact + static_cast<int>(share * static_cast<float>(buckets - exact)),
                  buckets - 1);
}

}  // namespace

// A geometric series for the largest power of two; the heads left over fall between its terms.
std::vector<float> alibi_slopes(int heads, Range own) {
  const auto whole = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
  std::vector<float> slopes;
  for (int head = own.first; head < own.end(); ++head) {
    const double term = head < whole ? head + 1 : head - whole + 0.5;
    slopes.push_back(static_cast<float>(std::exp2(-8 * term / whole)));
  }
  return slopes;
}

std::vector<float> relative_bias(const RelativeBiasSpec& spec, std::span<const float> buckets,
                                 bool both_ways) {
  const size_t heads = buckets.size() / spec.buckets;
  const int each_way = both_ways ? spec.buckets / 2 : spec.buckets;
  std::vector<float> table;
  for (size_t head = 0; head < heads; ++head) {
    for (int offset = -spec.max_distance; offset <= spec.max_distance; ++offset) {
      const int first = both_ways && offset > 0 ? each_way : 0;
      const int bucket = first + bucket_of(std::abs(offset), each_way, spec.max_distance);
      table.push_back(buckets[bucket * heads + head]);
    }
  }
  return table;
}

}  // namespace lockstep
