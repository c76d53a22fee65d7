#pragma once

// Each rank's part in an export or an import. Only rank 0 has the file.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/scheduling/prefix_mover.h"

namespace lockstep {

class Worker;

/// One tensor of the file. Its first dimension is the whole model's heads.
struct CacheTensor {
  enum class Kind : int32_t { keys, values, conv_queries, conv_keys, conv_values, state };

  int32_t cache = 0;  ///< Among the whole model's.
  Kind kind = Kind::keys;
  int32_t heads = 0;
  int32_t first_position = 0;  ///< Of keys and values.
  uint64_t head_bytes = 0;
  uint64_t offset = 0;  ///< In the file.
};

/// What rank 0 tells the others.
struct CacheTransfer {
  enum class Way { out, in };

  std::vector<BlockMove> moves;  ///< Those that were waiting for the next step.
  std::vector<CacheTensor> tensors;
  std::vector<PrefixBlock> blocks;

  std::string pack() const;
  static CacheTransfer unpack(std::string_view message);
};

/// Copies between the blocks and `file`, which is null but on rank 0, and is only read on the way
/// in. All ranks call it between steps. After an `AgreedError`, only the moves have been made.
void transfer_cache(const Worker& worker, CacheTransfer::Way way, const CacheTransfer& transfer,
                    std::byte* file);

}  // namespace lockstep
