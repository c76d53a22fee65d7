#include "runtime/chat/reasoning_parser.h"

#include <utility>

#include "runtime/calls/call_scanner.h"

namespace lockstep::chat {

std::string ReasoningParser::push(std::string_view text, bool last, std::string& reasoning) {
  std::string answer;
  while (!text.empty() && state_ != State::answer) {
    const bool taken = state_ == State::start ? take_start(text.front(), reasoning, answer)
                       : state_ == State::gap ? take_gap(text.front())
                                              : take_reasoning(text.front(), reasoning);
    if (taken) text.remove_prefix(1);
  }
  if (last && state_ == State::start) release(reasoning, answer);
  if (last) reasoning += std::exchange(held_, {});
  return answer += text;
}

bool ReasoningParser::take_start(char c, std::string& reasoning, std::string& answer) {
  if (c == kThink[matched_]) {
    ++matched_;
  } else if (matched_ > 0 || !is_space(c)) {
    release(reasoning, answer);
    return false;
  }
  held_ += c;
  if (matched_ == kThink.size()) {
    held_.clear();
    matched_ = 0;
    state_ = State::reasoning;
  }
  return true;
}

bool ReasoningParser::take_reasoning(char c, std::string& reasoning) {
  if (c == kThinkEnd[held_.size()]) {
    held_ += c;
    if (held_ == kThinkEnd) {
      held_.clear();
      state_ = keeps_line_breaks_ ? State::answer : State::gap;
    }
    return true;
  }
  if (held_.empty()) {
    reasoning += c;
    return true;
  }
  reasoning += std::exchange(held_, {});
  return false;
}

bool ReasoningParser::take_gap(char c) {
  if (c != '\n') state_ = State::answer;
  return c == '\n';
}

void ReasoningParser::release(std::string& reasoning, std::string& answer) {
  state_ = needs_tag_ ? State::answer : State::reasoning;
  const std::string held = std::exchange(held_, {});
  // What is held may end with the '<' of the closing tag.
  answer += push(held, /*last=*/false, reasoning);
}

std::string ReasoningSkipper::push(std::string_view text, bool last, std::string& before) {
  std::string reasoning;
  std::string answer = parser_.push(text, last, reasoning);
  held_ += text;
  if (!parser_.is_undecided()) {
    before.append(held_, 0, held_.size() - answer.size());
    held_.clear();
  }
  return answer;
}

}  // namespace lockstep::chat
