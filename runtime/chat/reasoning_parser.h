#pragma once

#include <lockstep/request.h>

#include <optional>
#include <string>
#include <string_view>

#include "runtime/calls/markers.h"
#include "runtime/calls/reasoning_format.h"

namespace lockstep::chat {

/// Takes the reasoning out of an answer, with the markers and line breaks around it.
class ReasoningParser {
 public:
  /// One that takes all text for the answer.
  ReasoningParser() = default;
  ReasoningParser(const ReasoningFormat& format, ReasoningStart start,
                  bool keeps_line_breaks = false);

  /// Appends to `reasoning`, and returns the rest. `last` lets go of what is held.
  std::string push(std::string_view text, bool last, std::string& reasoning);
  /// Ends the reasoning here. Returns what was held, which is then the answer's.
  std::string interrupt();

  bool is_reasoning() const {
    return place_ == Place::reasoning || (place_ == Place::start && assumes_reasoning_);
  }
  bool is_answering() const { return place_ == Place::answer; }
  /// Whether the reasoning is over, or there is none.
  bool is_past() const { return place_ == Place::gap || place_ == Place::answer; }
  /// How many of the last bytes may yet turn out to be a marker.
  size_t held() const { return held_.size(); }

 private:
  using Place = ReasoningFormat::Place;

  void take(char c, std::string& reasoning, std::string& answer);
  /// Makes the move whose marker is held. Returns whether there was one, or may yet be.
  bool try_moves();
  /// For when what is held is no marker.
  void release(std::string& reasoning, std::string& answer);

  const ReasoningFormat* format_ = nullptr;
  Place place_ = Place::answer;
  bool assumes_reasoning_ = false;
  bool keeps_line_breaks_ = false;
  std::string held_;
  size_t blank_ = 0;  ///< The white space that `held_` starts with, before a first marker.
};

/// The format that `sampling` names, or else that of "<think>". Throws for an unknown name.
const ReasoningFormat& reasoning_format_of(const SamplingParams& sampling);

/// Tells where the answer starts, and leaves the text as it is.
class ReasoningSkipper {
 public:
  ReasoningSkipper(const SamplingParams& sampling, ReasoningStart start);

  /// Appends to `before` what precedes the answer, and returns the rest.
  std::string push(std::string_view text, bool last, std::string& before);
  bool is_reasoning() const { return parser_.is_reasoning(); }
  std::string_view held() const { return held_; }

 private:
  ReasoningParser parser_;
  std::optional<MarkerFinder> call_;
  std::string held_;
};

}  // namespace lockstep::chat
