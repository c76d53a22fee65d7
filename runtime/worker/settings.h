#pragma once

#include <lockstep/options.h>

#include <cstddef>

#include "core/logger.h"
#include "kernels/backend.h"
#include "parallel/weights/weights.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// The options, with every choice made.
struct Settings {
  WeightFormat weights;
  DType cache_type = DType::float16;
  int block_size = 0;
  int max_model_len = 0;
  int max_sequences = 0;
  int max_batched_tokens = 0;
  int max_encoder_tokens = 0;  ///< In one step. An encoder's input is never chunked.
  bool replay = true;

  /// In one step. A host may want both the logits of a position and a token drawn from them.
  int max_logit_rows() const { return max_batched_tokens + max_sequences; }

  CacheShape cache_shape(const ShardPlan& shard) const {
    return {.dtype = cache_type,
            .block_size = block_size,
            .kv_heads = shard.heads.kv_heads,
            .head_dim = shard.heads.head_dim};
  }
};

/// Throws for an option that is wrong whatever the model, before anything is downloaded.
void check_options(const EngineOptions& options);

/// The number formats, in words.
std::string describe_formats(const Settings& settings);

DType choose_weight_type(const EngineOptions& options, const ModelSpec& spec, bool gpu,
                         const Logger& log);
Settings choose_settings(const EngineOptions& options, const ModelSpec& spec,
                         const BackendTraits& traits);

/// How many blocks one rank's pool gets, where `spare_bytes` is what its device has room for.
int choose_num_blocks(const EngineOptions& options, size_t bytes_per_block, size_t spare_bytes);

}  // namespace lockstep
