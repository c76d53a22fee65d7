#pragma once

#include <lockstep/tokenizer.h>

#include "runtime/chat/call_parser.h"

namespace lockstep::chat {

/// What a chat template does with tools, as found by rendering sample conversations.
struct TemplateTraits {
  bool shows_system = false;
  bool shows_tools = false;
  bool shows_calls = false;
  bool shows_results = false;
  bool text_arguments = false;  ///< It takes a call's arguments as a string, and not an object.
  bool short_ids = false;       ///< It insists on ids of `kShortId` characters.
  bool single_calls = false;    ///< It refuses or drops a message's second call.
  bool knows_thinking = false;
  /// Null if it writes calls in a form that we cannot read.
  const CallSyntax* syntax = &kHermes;
};

inline constexpr size_t kShortId = 9;

TemplateTraits probe_template(const Tokenizer& tokenizer);

}  // namespace lockstep::chat
