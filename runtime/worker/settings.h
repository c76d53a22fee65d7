#pragma once

#include <lockstep/options.h>

#include <cstddef>

#include "core/logger.h"
#include "kernels/backend.h"
#include "kvcache/cache_groups.h"
#include "parallel/weights/weights.h"
#include "runtime/models/model_spec.h"
#include "runtime/scheduling/speculative_config.h"

namespace lockstep {

enum class CacheGroups {
  by_window,  ///< Layers with a window hold only that.
  one,        ///< For a host that has one table for each sequence.
};

/// The options, with every choice made.
struct Settings {
  WeightFormat weights;
  DType cache_type = DType::float16;
  CacheLayout cache;
  int max_model_len = 0;
  int max_sequences = 0;
  int max_batched_tokens = 0;
  int max_encoder_tokens = 0;  ///< In one step. An encoder's input is never chunked.
  bool replay = true;
  /// A host makes the plans. It may ask for logits, and its sequences may read each other's slots.
  bool hosted = false;
  bool deterministic = false;  ///< Only a GPU has another mode.
  Range layers;                ///< Of this rank's stage. `cache.group_of` is for their caches.
  int max_loras = 0;           ///< 0 unless adapters are enabled.
  int max_lora_rank = 0;
  SpeculativeConfig speculation;
  bool records_routes = false;  ///< Of each token, among the experts.

  /// In one step. A host may want both the logits of a position and a token drawn from them.
  int max_logit_rows() const { return max_batched_tokens + max_sequences; }
  /// The most that a plan's `block_tables` can hold.
  size_t max_table_entries() const;
};

/// Throws for an option that is wrong whatever the model, before anything is downloaded.
void check_options(const EngineOptions& options);

/// Whether the tokenizer comes from elsewhere than the model.
inline bool has_own_tokenizer(const EngineOptions& options) {
  return !options.tokenizer.empty() || !options.tokenizer_revision.empty();
}

/// Throws if `--quantization` conflicts with the checkpoint.
Quantization choose_quantization(const EngineOptions& options, const ModelSpec& spec);

/// By the option, or by vLLM's variable. Throws if that has a value that means nothing.
bool asks_for_same_bits(const EngineOptions& options);

/// The number formats, in words.
std::string describe_formats(const Settings& settings);

DType choose_weight_type(const EngineOptions& options, const ModelSpec& spec, bool gpu,
                         const Logger& log);
/// For one of the `ranks` ranks of a stage.
Settings choose_settings(const EngineOptions& options, const ModelSpec& spec, Backend& backend,
                         int ranks, CacheGroups groups, int stage = 0);

/// How many blocks of `block_bytes` one rank's pool gets for each decoder group, beside one
/// recurrent state, where `spare_bytes` is what its device has room for.
int choose_num_blocks(const EngineOptions& options, const CacheLayout& cache, size_t block_bytes,
                      size_t spare_bytes);

/// The longest sequence that is served. Under `--max-model-len auto`, a pool of `num_blocks` may
/// make it shorter than the one that `settings` has room for.
int fit_model_len(const EngineOptions& options, const Settings& settings, int num_blocks);

}  // namespace lockstep
