#include "runtime/chat/reasoning_parser.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "runtime/calls/call_format.h"

namespace lockstep::chat {

ReasoningParser::ReasoningParser(const ReasoningFormat& format, ReasoningStart start,
                                 bool keeps_line_breaks)
    : format_(&format),
      place_(start == ReasoningStart::answering ? Place::answer : Place::start),
      assumes_reasoning_(start == ReasoningStart::thinking),
      keeps_line_breaks_(keeps_line_breaks) {}

std::string ReasoningParser::push(std::string_view text, bool last, std::string& reasoning) {
  if (!format_) return std::string(text);
  std::string answer;
  for (const char c : text) take(c, reasoning, answer);
  if (!last) return answer;
  const bool is_ending = std::ranges::any_of(format_->moves, [&](const auto& move) {
    return move.from == place_ && move.to == Place::end && held_.starts_with(move.marker);
  });
  const bool is_cut_header = format_->framed && !is_reasoning() && !is_answering();
  if (is_ending || is_cut_header) held_.clear();
  while (!held_.empty()) release(reasoning, answer);
  return answer;
}

std::string ReasoningParser::interrupt() {
  place_ = Place::answer;
  blank_ = 0;
  return std::exchange(held_, {});
}

void ReasoningParser::take(char c, std::string& reasoning, std::string& answer) {
  held_ += c;
  if (try_moves()) return;
  if (place_ == Place::start && held_.size() == blank_ + 1 && is_space(c)) {
    ++blank_;
  } else {
    release(reasoning, answer);
  }
}

bool ReasoningParser::try_moves() {
  const std::string_view tag = std::string_view(held_).substr(blank_);
  bool may_move = false;
  for (const ReasoningFormat::Move& move : format_->moves) {
    if (move.from != place_ || !move.marker.starts_with(tag)) continue;
    if (move.from == move.to && keeps_line_breaks_) continue;
    may_move = true;
    if (move.marker.size() > tag.size() || move.to == Place::end) continue;
    place_ = move.to;
    assumes_reasoning_ = false;
    held_.clear();
    blank_ = 0;
    break;
  }
  return may_move;
}

void ReasoningParser::release(std::string& reasoning, std::string& answer) {
  const std::string held = std::exchange(held_, {});
  std::string_view rest = held;
  blank_ = 0;
  if (place_ == Place::start || place_ == Place::gap) {
    place_ = is_reasoning() ? Place::reasoning : Place::answer;
  } else {
    (is_reasoning() ? reasoning : answer) += held[0];
    rest.remove_prefix(1);
  }
  for (const char c : rest) take(c, reasoning, answer);
}

const ReasoningFormat& reasoning_format_of(const SamplingParams& sampling) {
  const std::string& name = sampling.reasoning_parser;
  if (const auto* format = find_reasoning_format(name.empty() ? "qwen3" : name)) return *format;
  reject_field("reasoning_parser", "reasoning_parser must be empty, or one of {}",
               names_of(reasoning_formats()));
}

ReasoningSkipper::ReasoningSkipper(const SamplingParams& sampling, ReasoningStart start)
    : parser_(reasoning_format_of(sampling), start) {
  const CallFormat* calls = find_call_format(sampling.tool_call_parser);
  if (calls && calls->ends_reasoning) call_.emplace(calls->graph.openers[0]);
}

std::string ReasoningSkipper::push(std::string_view text, bool last, std::string& before) {
  std::string ignored;
  std::string answer;
  for (; !text.empty() && !parser_.is_answering(); text.remove_prefix(1)) {
    held_ += text[0];
    answer = parser_.push(text.substr(0, 1), /*last=*/false, ignored);
    if (call_ && is_reasoning() && call_->push(text[0], ignored)) parser_.interrupt();
  }
  if (last && !parser_.is_answering()) answer = parser_.push({}, last, ignored);
  if (parser_.is_answering()) answer += parser_.interrupt();
  const size_t undecided = is_reasoning() ? 0 : parser_.held();
  before.append(held_, 0, held_.size() - answer.size() - undecided);
  held_.erase(0, held_.size() - undecided);
  return answer += text;
}

}  // namespace lockstep::chat
