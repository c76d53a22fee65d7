#include "runtime/grammar/regex/regex.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace lockstep::grammar {
namespace {

// A nondeterministic automaton, built from the end backwards. All that follows a lookahead is then
// known, and can be intersected with it.
class Nfa {
 public:
  static constexpr int accept = 0;
  static constexpr int accept_any_rest = 1;

  explicit Nfa(Budget& budget) : budget_(budget) {
    add({});
    add({.edges = {{0, last_character, accept_any_rest}}, .skips = {accept}});
  }

  // A state that matches `regex` and goes on to `next`.
  int build(const Regex& regex, int next) {
    budget_.spend(16);
    using enum Regex::Kind;
    State state;
    switch (regex.kind) {
      case characters:
        for (const auto& [first, last] : regex.characters)
          state.edges.push_back({first, last, next});
        break;
      case sequence:
        for (size_t i = regex.parts.size(); i-- > 0;) next = build(regex.parts[i], next);
        return next;
      case choice:
        for (const Regex& part : regex.parts) state.skips.push_back(build(part, next));
        break;
      case repeat:
        return build_repeat(regex.parts[0], regex.count, next);
      case ahead:
      case not_ahead:
        return build_lookahead(regex, next);
      case start:
      case end:
        state = {.skips = {next}, .only = regex.kind == start ? Only::at_start : Only::at_end};
        break;
    }
    return add(std::move(state));
  }

  int after_any_text(int next) {
    const int self = static_cast<int>(states_.size());
    return add({.edges = {{0, last_character, self}}, .skips = {next}});
  }

  Dfa determinize(int from, bool at_start) {
    Dfa dfa;
    std::map<std::vector<int>, int> numbers;
    std::vector<const std::vector<int>*> sets;
    const auto number = [&](std::vector<int> set) {
      budget_.spend(64 + 8 * set.size());
      const auto [place, is_new] = numbers.try_emplace(std::move(set), sets.size());
      if (is_new) sets.push_back(&place->first);
      return place->second;
    };
    number(closure({from}, at_start));
    while (dfa.states.size() < sets.size()) {
      const std::vector<int>& set = *sets[dfa.states.size()];
      std::vector<std::tuple<char32_t, int, int>> changes;  // Where, how, and of which target.
      for (const int member : set) {
        for (const auto& [first, last, to] : states_[member].edges) {
          changes.emplace_back(first, 1, to);
          changes.emplace_back(last + 1, -1, to);
        }
      }
      budget_.spend(state_steps + 24 * changes.size());
      std::ranges::sort(changes);
      Dfa::State state{.final = !set.empty() && set[0] == accept};
      std::map<int, int> open;
      for (size_t i = 0; i + 1 < changes.size(); ++i) {
        const auto [first, change, to] = changes[i];
        open[to] += change;
        if (open[to] == 0) open.erase(to);
        const char32_t end = std::get<0>(changes[i + 1]);
        if (end == first || open.empty()) continue;
        std::vector<int> targets;
        targets.reserve(open.size());
        for (const auto& entry : open) targets.push_back(entry.first);
        state.add(first, end - 1, number(closure(targets, false)));
      }
      dfa.states.push_back(std::move(state));
    }
    return reduced(std::move(dfa), budget_);
  }

 private:
  enum class Only { anywhere, at_start, past_start, at_end };

  struct State {
    std::vector<Dfa::Edge> edges;
    std::vector<int> skips;
    Only only = Only::anywhere;
    int64_t seen[2] = {};  // The last closure that came here, before and after an `at_end`.
  };

  int add(State state) {
    budget_.spend(state_steps + 16 * state.edges.size());
    states_.push_back(std::move(state));
    return static_cast<int>(states_.size()) - 1;
  }

  int build_repeat(const Regex& part, Count count, int next) {
    int from = next;
    if (count.max == unlimited) {
      from = add({.skips = {next}});
      ++open_loops_;
      const int body = build(part, from);
      --open_loops_;
      states_[from].skips.push_back(body);
    } else {
      for (int64_t i = count.min; i < count.max; ++i) {
        const int body = build(part, from);
        from = add({.skips = {body, next}});
      }
    }
    for (int64_t i = 0; i < count.min; ++i) from = build(part, from);
    return from;
  }

  int build_lookahead(const Regex& regex, int next) {
    if (open_loops_ > 0) {
      cannot_enforce(budget_.subject, "it has a lookahead inside * or +; move it out");
    }
    const int condition = build(regex.parts[0], accept_any_rest);
    State fork;
    for (const bool at_start : {true, false}) {
      const auto combine = regex.kind == Regex::Kind::ahead ? both : without;
      const Dfa dfa =
          combine(determinize(next, at_start), determinize(condition, at_start), budget_);
      if (dfa.empty()) continue;
      const int offset = static_cast<int>(states_.size());
      for (const Dfa::State& state : dfa.states) {
        State copy{.edges = state.edges};
        for (Dfa::Edge& edge : copy.edges) edge.to += offset;
        if (state.final) copy.skips = {accept};
        add(std::move(copy));
      }
      fork.skips.push_back(
          add({.skips = {offset}, .only = at_start ? Only::at_start : Only::past_start}));
    }
    return add(std::move(fork));
  }

  // The states that matter among those reached without a character, sorted.
  std::vector<int> closure(const std::vector<int>& from, bool at_start) {
    ++closures_;
    std::vector<std::pair<int, bool>> pending;
    pending.reserve(from.size());
    for (const int state : from) pending.emplace_back(state, false);
    std::vector<int> set;
    bool accepts = false;
    while (!pending.empty()) {
      budget_.spend(4);
      auto [index, ended] = pending.back();
      pending.pop_back();
      if (index == accept_any_rest && !ended) return {accept, accept_any_rest};
      State& state = states_[index];
      if (state.only == (at_start ? Only::past_start : Only::at_start)) continue;
      ended = ended || state.only == Only::at_end;
      if (std::exchange(state.seen[ended], closures_) == closures_) continue;
      accepts = accepts || index == accept;
      if (!ended && !state.edges.empty()) set.push_back(index);
      for (const int to : state.skips) pending.emplace_back(to, ended);
    }
    if (accepts) set.push_back(accept);
    std::ranges::sort(set);
    return set;
  }

  Budget& budget_;
  std::vector<State> states_;
  int open_loops_ = 0;
  int64_t closures_ = 0;
};

}  // namespace

Dfa matching(std::string_view regex, Budget& budget) {
  return matching(parse_regex(regex, Reading::narrow, budget), budget);
}

Dfa matching(const Regex& regex, Budget& budget) {
  Nfa nfa(budget);
  return nfa.determinize(nfa.build(regex, Nfa::accept), true);
}

Dfa containing(std::string_view regex, Reading reading, Budget& budget) {
  Nfa nfa(budget);
  const int match = nfa.build(parse_regex(regex, reading, budget), Nfa::accept_any_rest);
  return nfa.determinize(nfa.after_any_text(match), true);
}

}  // namespace lockstep::grammar
