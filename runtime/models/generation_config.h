#pragma once

#include <lockstep/engine.h>

#include <filesystem>
#include <optional>
#include <vector>

#include "runtime/scheduling/token_rules.h"

namespace lockstep {

struct GenerationConfig {
  SamplingParams sampling;
  std::vector<TokenId> end_tokens;
  std::optional<TokenId> decoder_start;  ///< For an encoder-decoder.
  std::optional<TokenId> forced_first;
  TokenRules rules;
  bool asks_to_sample = false;  ///< Whether `do_sample` is there, and true.
  /// Of the decoder's prompt and answer together, or 0. An encoder-decoder's go into `sampling`.
  int min_length = 0;
  int max_length = 0;
  int token_limit = 0;  ///< The user's own `max_new_tokens`, which no request may pass; or 0.
};

/// The `generation_config.json` that the options choose for the model in `folder`.
std::filesystem::path generation_file(const std::filesystem::path& folder,
                                      const EngineOptions& options);

/// Reads that file under the options' overrides, and warns of each setting that we do not apply.
GenerationConfig read_generation_config(const std::filesystem::path& folder,
                                        const EngineOptions& options);

/// Drops tokens that the model cannot produce, and settles its default sampling. Throws if it
/// cannot start as these say.
void fit_to_model(GenerationConfig& generation, ModelInfo& model);

}  // namespace lockstep
