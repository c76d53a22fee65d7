#pragma once

// Checks of a caller's input. Each throws with the field at fault.

#include <lockstep/model_info.h>

#include <cstdint>
#include <span>

namespace lockstep {

void check_tokens(const char* field, std::span<const TokenId> tokens, const ModelInfo& model);
/// Returns how many positions they are for.
size_t count_embeddings(const char* field, std::span<const float> values, const ModelInfo& model);
void check_finite(const char* field, std::span<const float> values);

/// Checks the settings that need no tokenizer, fixes the seed, and makes a tiny temperature 0.
void settle_sampling(SamplingParams& sampling, const ModelInfo& model);

}  // namespace lockstep
