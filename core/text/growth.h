#pragma once

#include <cstddef>

#include "core/fail.h"

namespace lockstep::text {

/// In a normaliser, a pre-tokenizer or a decoder. Steps call each other, so this bounds the stack.
inline constexpr size_t max_steps = 256;

/// How many times longer a stage of a tokenizer may make a text. Published ones reach about 11,
/// and a few steps that each double it would reach any size.
inline constexpr size_t max_growth = 32;

/// A short text gets room for a prefix too.
inline size_t largest_from(size_t size) { return max_growth * (size + 8); }

inline void check_growth(size_t size, size_t limit) {
  if (size <= limit) return;
  reject("the model's tokenizer.json makes this text more than {} times longer; correct the file",
         max_growth);
}

}  // namespace lockstep::text
