#pragma once

#include <string>
#include <string_view>

namespace lockstep::chat {

inline constexpr std::string_view kThink = "<think>";
inline constexpr std::string_view kThinkEnd = "</think>";

/// Takes the reasoning off the front of an answer.
class ReasoningParser {
 public:
  enum class Start {
    answering,
    undecided,  ///< There is reasoning if the text opens with the tag.
    thinking,   ///< There is reasoning, with or without the tag.
  };

  explicit ReasoningParser(Start start = Start::answering)
      : state_(start == Start::answering ? State::answer : State::start),
        needs_tag_(start == Start::undecided) {}

  /// Appends to `reasoning`, and returns the rest. `last` lets go of what is held.
  std::string push(std::string_view text, bool last, std::string& reasoning);

 private:
  enum class State { start, reasoning, answer };

  /// Each takes one byte, or returns false to have it offered again in a new state.
  bool take_start(char c, std::string& reasoning, std::string& answer);
  bool take_reasoning(char c, std::string& reasoning);
  void release(std::string& reasoning, std::string& answer);

  State state_;
  bool needs_tag_;
  std::string held_;
  size_t matched_ = 0;
};

}  // namespace lockstep::chat
