#pragma once

#include <lockstep/chat.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "runtime/chat/template_traits.h"
#include "runtime/chat/tools.h"

namespace lockstep::text {
class ControlTokens;
}

namespace lockstep::chat {

/// All that a caller puts into a prompt.
struct Conversation {
  Json messages;  ///< From `read_messages`.
  Json tools;
  Json variables;
};

struct PromptSettings {
  const Tokenizer& tokenizer;
  const TemplateTraits& traits;
  const text::ControlTokens* controls;  ///< Null if the conversation may spell them.
  const ChatRequest& request;
  const Tools& tools;
};

struct Prompt {
  std::string text;
  std::vector<TokenId> tokens;
};

/// Every message's text is in the prompt. Throws if the template cannot be brought to that.
Prompt write_prompt(const PromptSettings& settings, Conversation conversation);

}  // namespace lockstep::chat
