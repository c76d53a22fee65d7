#pragma once

#include <cstdint>
#include <vector>

namespace lockstep {

using Buckets = std::vector<double>;

// Each list of buckets holds all of vLLM's bounds, so that objectives written for it carry over.
// Those in seconds add finer ones at the low end, where vLLM's first bucket would take everything.

inline Buckets first_token_buckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.35, 0.5,
          0.75,  1,      1.5,   2.5,  5,    7.5,  10,   20,   40,  80,   160,  640,  2560};
}

inline Buckets token_gap_buckets() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2,
          0.3,   0.4,    0.5,   0.75,   1,    2.5,   5,     7.5,   10,   20,    40,  80};
}

inline Buckets request_time_buckets() {
  return {0.001, 0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1,   1.5, 2,   2.5,  5,   10,
          15,    20,   30,   40,  50,  60,  120, 240, 480, 960, 1920, 7680};
}

inline Buckets step_token_buckets() {
  return {1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384};
}

inline Buckets block_time_buckets() {
  return {0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5,  1,   2,
          5,     10,    20,    30,   60,   120,  300, 600, 1200, 1800};
}

/// 1, 2, 5, 10, 20 and so on, as far as `limit`.
inline Buckets length_buckets(int limit) {
  Buckets buckets;
  for (int64_t decade = 1; decade <= limit; decade *= 10) {
    for (const int64_t bound : {decade, 2 * decade, 5 * decade}) {
      if (bound <= limit) buckets.push_back(static_cast<double>(bound));
    }
  }
  return buckets;
}

}  // namespace lockstep
