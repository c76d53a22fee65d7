#pragma once

#include <lockstep/tokenizer.h>

#include <filesystem>
#include <memory>
#include <optional>

namespace lockstep {

struct LoadedTokenizer {
  std::shared_ptr<const Tokenizer> tokenizer;
  std::optional<TokenId> end_token;  ///< `eos_token` in the tokenizer's own settings.
};

/// A folder's `tokenizer.json`, or without one its `tiktoken.model`. Throws if it has neither.
std::filesystem::path find_vocabulary(const std::filesystem::path& folder);

/// Reads a model folder's tokenizer and chat template. A non-empty `chat_template` names a file
/// that replaces the folder's template.
LoadedTokenizer load_tokenizer(const std::filesystem::path& folder,
                               const std::filesystem::path& chat_template = {});

}  // namespace lockstep
