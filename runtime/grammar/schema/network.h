#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

// Builds the network of one rule for JSON. Each step starts from a state, and returns a new one.
class Network {
 public:
  Network(int gap_rule, Budget& budget) : gap_rule_(gap_rule), budget_(budget) {}
  // For one with no gaps.
  explicit Network(Budget& budget) : budget_(budget) {}

  int state() {
    budget_.spend(state_steps);
    states_.emplace_back();
    return static_cast<int>(states_.size()) - 1;
  }

  void join(int from, int to) { states_[from].push_back({Kind::skip, to}); }

  int text(int from, std::string_view bytes) {
    for (const unsigned char byte : bytes) from = add(from, {.kind = Kind::byte, .value = byte});
    return from;
  }

  int maybe(int from, std::string_view bytes) { return bypass(from, text(from, bytes)); }

  // What may part an answer from the text before it: a space, or up to two line breaks.
  int blank(int from) {
    const int after = maybe(from, " ");
    join(maybe(text(from, "\n"), "\n"), after);
    return after;
  }

  int call(int from, int rule) { return add(from, {.kind = Kind::call, .value = rule}); }

  int gap(int from) { return bypass(from, call(from, gap_rule_)); }
  int comma(int from) { return gap(text(from, ",")); }
  int colon(int from) { return maybe(text(from, ":"), " "); }

  void call_to(int from, int rule, Count times, int to) {
    if (times.max > 0) {
      states_[from].push_back({Kind::call, to, rule, {std::max<int64_t>(times.min, 1), times.max}});
    }
    if (times.min == 0) join(from, to);
  }

  // Adds a copy of a rule's states, and returns the first.
  int append(const Rule& rule) {
    const int first = static_cast<int>(states_.size());
    for (const std::vector<Rule::Edge>& edges : rule.network) {
      const int copy = state();
      states_[copy] = edges;
      for (Rule::Edge& edge : states_[copy]) edge.to += first;
    }
    return first;
  }

  Rule take() { return {.network = std::move(states_)}; }

 private:
  using Kind = Rule::Edge::Kind;

  int add(int from, Rule::Edge edge) {
    edge.to = state();
    states_[from].push_back(edge);
    return edge.to;
  }

  int bypass(int from, int to) {
    join(from, to);
    return to;
  }

  int gap_rule_ = 0;
  Budget& budget_;
  std::vector<std::vector<Rule::Edge>> states_{2};
};

}  // namespace lockstep::grammar
