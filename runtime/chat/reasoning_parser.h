#pragma once

#include <lockstep/request.h>

#include <string>
#include <string_view>

#include "runtime/calls/call_syntax.h"

namespace lockstep::chat {

/// Takes the reasoning off the front of an answer, with the line breaks that follow it.
class ReasoningParser {
 public:
  explicit ReasoningParser(ReasoningStart start = ReasoningStart::answering,
                           bool keeps_line_breaks = false)
      : state_(start == ReasoningStart::answering ? State::answer : State::start),
        needs_tag_(start == ReasoningStart::undecided),
        keeps_line_breaks_(keeps_line_breaks) {}

  /// Appends to `reasoning`, and returns the rest. `last` lets go of what is held.
  std::string push(std::string_view text, bool last, std::string& reasoning);
  /// Whether what is held may yet turn out to be the answer's.
  bool is_undecided() const { return state_ == State::start && needs_tag_; }
  /// Whether the reasoning is over, or there is none.
  bool is_past() const { return state_ == State::gap || state_ == State::answer; }

 private:
  enum class State { start, reasoning, gap, answer };

  /// Each takes one byte, or returns false to have it offered again in a new state.
  bool take_start(char c, std::string& reasoning, std::string& answer);
  bool take_reasoning(char c, std::string& reasoning);
  bool take_gap(char c);
  void release(std::string& reasoning, std::string& answer);

  State state_;
  bool needs_tag_;
  bool keeps_line_breaks_;
  std::string held_;
  size_t matched_ = 0;
};

/// Tells where the answer starts, and leaves the text as it is.
class ReasoningSkipper {
 public:
  explicit ReasoningSkipper(ReasoningStart start) : parser_(start) {}

  /// Appends to `before` what precedes the answer, and returns the rest.
  std::string push(std::string_view text, bool last, std::string& before);
  bool is_reasoning() const { return !parser_.is_undecided() && !parser_.is_past(); }
  std::string_view held() const { return held_; }

 private:
  ReasoningParser parser_;
  std::string held_;
};

}  // namespace lockstep::chat
