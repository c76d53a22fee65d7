#pragma once

#include <lockstep/chat.h>
#include <lockstep/model_info.h>
#include <lockstep/tokenizer.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::openai {

/// All that reading a request and writing its reply need to know. None of it takes weights.
struct Model {
  ModelInfo info;
  std::shared_ptr<const Tokenizer> tokenizer;    ///< Null with --skip-tokenizer-init.
  std::optional<ChatFormat> chat;                ///< Set if the tokenizer is.
  std::function<int(size_t)> room_to_answer;     ///< As in `Engine`.
  std::function<std::string()> fingerprint;      ///< Of the weights that serve now.
  std::function<std::vector<LoraInfo>()> loras;  ///< As in `Engine`. It may be null.

  /// Without a tokenizer it throws, and blames `field` for needing one.
  const Tokenizer& tokenizer_for(const std::string& field) const;
};

}  // namespace lockstep::openai
