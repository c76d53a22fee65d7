#pragma once

#include <lockstep/export.h>
#include <lockstep/options.h>

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

/// An allowance for a GPU's activations, libraries and graphs, which only loading can measure.
inline constexpr uint64_t kGpuWorkingBytes = uint64_t{2} << 30;

struct RankCapacity {
  int first_query_head = 0;
  int query_heads = 0;
  int first_kv_head = 0;
  int kv_heads = 0;
  int mlp_width = 0;
  int vocab_rows = 0;
  uint64_t weight_bytes = 0;
  uint64_t cache_bytes_per_token = 0;    ///< While it is inside every layer's window.
  uint64_t cache_bytes = 0;              ///< Of its pool.
  uint64_t cache_bytes_per_context = 0;  ///< For one sequence of `max_model_len` tokens.
  /// Of each sequence's recurrent state. The last two include one.
  uint64_t state_bytes = 0;
  int stage = 0;  ///< Rank 0 is in the last.
  int first_layer = 0;
  int layers = 0;
};

struct Capacity {
  std::string architecture;
  std::string dtype;
  std::string kv_cache_dtype;
  int max_model_len = 0;
  int block_size = 0;
  int num_blocks = 0;  ///< The smallest capacity among the ranks.
  std::vector<RankCapacity> ranks;
};

/// How a model would be shared out, from its config alone.
LOCKSTEP_API Capacity plan_capacity(const EngineOptions& options);

}  // namespace lockstep
