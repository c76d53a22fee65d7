#include "runtime/chat/answer_parser.h"

#include <utility>

namespace lockstep::chat {

AnswerParser::AnswerParser(ReasoningParser reasoning, std::optional<CallParser> calls,
                           EarlyCall early_call)
    : reasoning_(std::move(reasoning)), calls_(std::move(calls)), early_call_(early_call) {
  if (calls_ && early_call != EarlyCall::is_reasoning && !reasoning_.is_past()) {
    early_calls_ = calls_->anywhere();
  }
}

ChatDelta AnswerParser::push(std::string_view text, FinishReason reason) {
  const bool last = reason != FinishReason::none;
  const bool cut_off = reason != FinishReason::stop;
  ChatDelta delta;
  std::string answer;
  for (; early_calls_ && !text.empty(); text.remove_prefix(1)) {
    std::string thought;
    answer += reasoning_.push(text.substr(0, 1), /*last=*/false, thought);
    push_early(thought, delta);
    if (early_call_ == EarlyCall::ends_reasoning && !found_.tool_calls.empty()) {
      answer += reasoning_.interrupt();
      count_early_calls(delta);
    } else if (reasoning_.is_past()) {
      dismiss_early_calls(delta);
    }
  }
  std::string thought;
  answer += reasoning_.push(text, last, early_calls_ ? thought : delta.reasoning);
  if (early_calls_ && last) {
    push_early(thought, delta);
    if (!cut_off && !reasoning_.is_past()) {
      early_calls_->finish(cut_off, found_);
      count_early_calls(delta);
      return delta;
    }
    dismiss_early_calls(delta);
  }
  if (!calls_) {
    delta.content = std::move(answer);
    return delta;
  }
  calls_->push(answer, delta);
  if (last) calls_->finish(cut_off, delta);
  return delta;
}

void AnswerParser::push_early(std::string_view reasoning, ChatDelta& out) {
  for (const char c : reasoning) {
    held_ += c;
    early_calls_->push({&c, 1}, found_);
    if (!found_.tool_calls.empty()) continue;
    held_.erase(0, found_.content.size());
    out.reasoning += std::exchange(found_.content, {});
  }
}

void AnswerParser::count_early_calls(ChatDelta& out) {
  out.reasoning += found_.content;
  out.tool_calls = std::move(found_.tool_calls);
  calls_ = std::exchange(early_calls_, std::nullopt);
}

void AnswerParser::dismiss_early_calls(ChatDelta& out) {
  out.reasoning += held_;
  early_calls_.reset();
}

}  // namespace lockstep::chat
