#pragma once

// The sampling fields that speak of text, turned into rules on tokens. Each throws with the field
// at fault. The tokenizer may be null, and otherwise outlives the result.

#include <optional>
#include <vector>

#include "runtime/scheduling/task.h"

namespace lockstep {

/// Each word as it starts a text, and as it follows a space.
std::vector<std::vector<TokenId>> encode_bad_words(const Task& task, const Tokenizer* tokenizer);

std::optional<ThinkingBudget> make_thinking_budget(const Task& task, const Tokenizer* tokenizer);

}  // namespace lockstep
