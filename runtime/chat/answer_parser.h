#pragma once

#include <lockstep/chat.h>

#include <optional>
#include <string>
#include <string_view>

#include "runtime/chat/call_parser.h"
#include "runtime/chat/reasoning_parser.h"

namespace lockstep::chat {

/// Takes one answer apart into reasoning, content and calls.
class AnswerParser {
 public:
  /// What a call means while the reasoning is open.
  enum class EarlyCall {
    is_reasoning,
    ends_reasoning,
    counts_if_unclosed,  ///< All from there on is held back until that is known.
  };

  AnswerParser() = default;
  AnswerParser(ReasoningParser reasoning, std::optional<CallParser> calls, EarlyCall early_call);

  ChatDelta push(std::string_view text, FinishReason reason);
  bool called() const { return calls_ && calls_->called(); }

 private:
  void push_early(std::string_view reasoning, ChatDelta& out);
  /// These settle what is held of the reasoning, one way or the other.
  void count_early_calls(ChatDelta& out);
  void dismiss_early_calls(ChatDelta& out);

  ReasoningParser reasoning_;
  std::optional<CallParser> calls_;
  EarlyCall early_call_ = EarlyCall::is_reasoning;
  std::optional<CallParser> early_calls_;  ///< Until the reasoning is over.
  std::string held_;                       ///< The reasoning that they may have.
  ChatDelta found_;                        ///< In `held_`.
};

}  // namespace lockstep::chat
