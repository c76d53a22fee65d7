#include "runtime/grammar/answers/answer_rules.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "core/json.h"
#include "runtime/calls/reasoning_format.h"
#include "runtime/grammar/answers/call_rules.h"
#include "runtime/grammar/schema/network.h"
#include "runtime/grammar/schema/notation.h"

namespace lockstep::grammar {
namespace {

using chat::ReasoningFormat;
using Place = ReasoningFormat::Place;

// What free text may not hold, and the markers that may then come in its place.
struct Stops {
  void add(std::string_view marker, std::string_view before = {}, std::string_view after = {}) {
    regex += fmt::format("{}{}{}{}", regex.empty() ? "" : "|", before, bytes_regex(marker), after);
    markers.emplace_back(marker);
  }

  std::string regex;
  std::vector<std::string> markers;
};

// The root has a state for each place in an answer, and its other rules are the parts'.
class Framer {
 public:
  Framer(const StructuredOutputs& outputs, Budget& budget)
      : outputs_(outputs),
        format_(chat::find_call_format(outputs.calls)),
        reasoning_(outputs.reasoning_start == ReasoningStart::answering
                       ? nullptr
                       : chat::find_reasoning_format(outputs.reasoning)),
        is_free_(format_ && outputs.call_use == CallUse::among_text),
        is_framed_(reasoning_ && reasoning_->framed),
        budget_(budget) {
    for (int& state : places_) state = root_.state();
    root_.join(at(Place::end), Rule::end);
  }

  Rules write(std::optional<Rules> content, std::optional<CallRules> calls) {
    if (content) add_content(std::move(*content));
    if (calls) add_calls(std::move(*calls));
    if (is_free_) add_free_answer();
    if (reasoning_) {
      add_reasoning();
    } else {
      root_.join(Rule::start, at(Place::answer));
    }
    rules_[0] = root_.take();
    remove_dead_ends(rules_);
    return std::move(rules_);
  }

 private:
  int at(Place place) const { return places_[static_cast<size_t>(place)]; }

  int add(Rule rule) {
    rules_.push_back(std::move(rule));
    return static_cast<int>(rules_.size()) - 1;
  }

  std::vector<ReasoningFormat::Move> moves_from(Place place) const {
    std::vector<ReasoningFormat::Move> moves;
    if (reasoning_) moves = reasoning_->moves;
    std::erase_if(moves, [&](const auto& move) { return move.from != place || move.to == place; });
    return moves;
  }

  void add_moves(Place place, int from) {
    for (const auto& move : moves_from(place))
      root_.join(root_.text(from, move.marker), at(move.to));
  }

  // Returns the state after some text, which may be empty.
  int free_text(int from, Stops stops) {
    const Dfa texts = without_empty(bytes_avoiding(stops.regex, budget_), budget_);
    const int after = root_.state();
    root_.call_to(from, add({.leaf = texts, .followers = std::move(stops.markers)}), {0, 1}, after);
    return after;
  }

  // Its rules keep their places, and its root becomes one of them.
  void add_content(Rules content) {
    rules_ = std::move(content);
    Rule rule = std::move(rules_[0]);
    const bool may_be_empty = rule.is_leaf() && rule.leaf.states[0].final;
    if (may_be_empty) rule.leaf = without_empty(rule.leaf, budget_);
    const int after = root_.state();
    root_.join(after, Rule::end);
    for (const auto& move : moves_from(Place::answer)) {
      if (move.to != Place::end) continue;
      rule.followers.emplace_back(move.marker);
      root_.join(root_.text(after, move.marker), Rule::end);
    }
    root_.call_to(at(Place::answer), add(std::move(rule)), {may_be_empty ? 0 : 1, 1}, after);
  }

  void add_calls(CallRules calls) {
    const int offset = static_cast<int>(rules_.size()) - 1;
    for (Rule& rule : calls.rules) {
      for (auto& edges : rule.network) {
        for (Rule::Edge& edge : edges)
          edge.value += edge.kind == Rule::Edge::Kind::call ? offset : 0;
      }
    }
    std::move(calls.rules.begin() + 1, calls.rules.end(), std::back_inserter(rules_));
    calls_ = std::move(calls.rules[0]);
    whole_ = std::move(calls.whole);
    first_call_ = copy_calls(is_free_ ? at(Place::answer) : Rule::end);
    root_.join(at(is_framed_ ? Place::start : Place::answer), first_call_);
  }

  // Returns the state before them.
  int copy_calls(int after) {
    const int first = root_.append(calls_);
    root_.join(first + Rule::end, after);
    for (const int state : whole_) root_.join(first + state, Rule::end);
    return first + Rule::start;
  }

  // Reasoning may mention a tag, so there it opens a call only if JSON follows.
  void add_openers(Stops& stops, bool may_be_mentioned) const {
    const bool has_json = may_be_mentioned && format_->graph.find(chat::Part::Kind::object);
    const auto& openers = format_->graph.openers;
    for (const std::string_view opener : openers) {
      const auto ends_so = [&](auto other) { return other != opener && opener.ends_with(other); };
      if (chat::is_bare(opener)) {
        stops.add(opener, R"(^[ \t\r\n;,]*)");
      } else if (std::ranges::none_of(openers, ends_so)) {
        stops.add(opener, "", has_json ? R"([ \t\r\n]*[\[{])" : "");
      } else {
        stops.markers.emplace_back(opener);
      }
    }
  }

  void add_free_answer() {
    Stops stops;
    add_openers(stops, /*may_be_mentioned=*/false);
    for (const auto& move : moves_from(Place::answer)) {
      if (move.to != Place::end) stops.add(move.marker);
    }
    if (!is_framed_) {
      for (const auto& move : moves_from(Place::start)) stops.add(move.marker, R"(^[ \t\r\n]*)");
    }
    const int after = free_text(at(Place::answer), std::move(stops));
    root_.join(after, Rule::end);
    root_.join(after, first_call_);
    add_moves(Place::answer, after);
  }

  void add_reasoning() {
    const bool is_open = outputs_.reasoning_start == ReasoningStart::thinking;
    root_.join(Rule::start, at(is_open ? Place::reasoning : Place::start));
    add_moves(Place::start, is_framed_ ? at(Place::start) : root_.blank(at(Place::start)));
    // A line break that a regex, a choice or a grammar does not ask for would be part of the
    // answer.
    const bool is_json = !outputs_.json.empty() || outputs_.json_object;
    const int past_gap = is_json && !is_framed_ ? root_.blank(at(Place::gap)) : at(Place::gap);
    // MiniMax leaves two lines empty before its calls.
    if (format_ && !is_framed_) root_.join(root_.text(at(Place::gap), "\n\n\n"), past_gap);
    add_moves(Place::gap, past_gap);
    if (!is_framed_) {
      root_.join(at(Place::start), at(Place::answer));
      root_.join(past_gap, at(Place::answer));
    }

    const bool has_calls = format_ && !is_framed_ && (is_free_ || format_->ends_reasoning);
    Stops stops;
    for (const auto& move : moves_from(Place::reasoning)) stops.add(move.marker);
    if (has_calls) add_openers(stops, /*may_be_mentioned=*/!format_->ends_reasoning);
    const int after = free_text(at(Place::reasoning), std::move(stops));
    add_moves(Place::reasoning, after);
    if (is_free_) root_.join(after, Rule::end);
    if (has_calls) {
      root_.join(after, format_->ends_reasoning ? first_call_ : copy_calls(at(Place::reasoning)));
    }
  }

  const StructuredOutputs& outputs_;
  const chat::CallFormat* format_;
  const ReasoningFormat* reasoning_;
  bool is_free_;
  bool is_framed_;
  Budget& budget_;
  Network root_{budget_};
  Rules rules_{1};
  std::array<int, static_cast<size_t>(Place::end) + 1> places_{};
  Rule calls_;
  std::vector<int> whole_;
  int first_call_ = 0;
};

// The schemas of a call and of an answer, from one whose last choice is the answer's.
std::pair<std::string, std::string> split_choices(const std::string& schema) {
  Json calls = parse_json(schema, "the schema");
  if (!calls.contains("anyOf") || !calls["anyOf"].is_array() || calls["anyOf"].size() < 2) {
    refuse(R"(a choice between a call and an answer needs an "anyOf" that ends with the answer)");
  }
  Json answer = calls;
  answer["anyOf"] = Json::array({calls["anyOf"].back()});
  calls["anyOf"].erase(calls["anyOf"].size() - 1);
  return {to_text(calls), to_text(answer)};
}

}  // namespace

void check_formats(const StructuredOutputs& outputs) {
  if (!outputs.calls.empty() && (!chat::find_call_format(outputs.calls) || outputs.json.empty())) {
    refuse("calls goes with json, and must be one of {}", names_of(chat::call_formats()));
  }
  if (!outputs.reasoning.empty() && !chat::find_reasoning_format(outputs.reasoning)) {
    refuse("reasoning must be one of {}", names_of(chat::reasoning_formats()));
  }
  if (!outputs.after.empty() && !(outputs.calls.empty() && outputs.reasoning.empty())) {
    refuse("`after` cannot go with calls or reasoning; set reasoning and reasoning_start instead");
  }
}

std::vector<std::string_view> markers_of(const StructuredOutputs& outputs) {
  std::vector<std::string_view> markers;
  if (const auto* calls = chat::find_call_format(outputs.calls)) markers = calls->markers();
  if (const auto* reasoning = chat::find_reasoning_format(outputs.reasoning)) {
    std::ranges::copy(reasoning->markers(), std::back_inserter(markers));
  }
  return markers;
}

Rules answer_rules(const StructuredOutputs& outputs,
                   const std::function<Rules(const StructuredOutputs&)>& content_rules,
                   Budget& budget) {
  const chat::CallFormat* format = chat::find_call_format(outputs.calls);
  if (!format && outputs.reasoning.empty()) return content_rules(outputs);
  if (!format) return Framer(outputs, budget).write(content_rules(outputs), std::nullopt);

  std::optional<Rules> content;
  std::string schema = outputs.json;
  if (outputs.call_use == CallUse::one_or_answer) {
    StructuredOutputs answer;
    std::tie(schema, answer.json) = split_choices(outputs.json);
    content = content_rules(answer);
  }
  const CallUse use = outputs.call_use;
  CallRules calls = call_rules(*format, schema,
                               use == CallUse::among_text || use == CallUse::one_or_more, budget);
  if (!remove_dead_ends(calls.rules)) {
    refuse("no call can be found that satisfies the schema; loosen it");
  }
  return Framer(outputs, budget).write(std::move(content), std::move(calls));
}

}  // namespace lockstep::grammar
