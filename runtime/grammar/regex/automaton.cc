#include "runtime/grammar/regex/automaton.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "core/text/utf8.h"

namespace lockstep::grammar {
namespace {

// The states that can be reached, each after those that it leads to, but for cycles.
std::vector<int> post_order(const Dfa& dfa) {
  std::vector<int> order;
  if (dfa.empty()) return order;
  std::vector<bool> seen(dfa.states.size());
  std::vector<std::pair<int, size_t>> path{{0, 0}};
  seen[0] = true;
  while (!path.empty()) {
    const auto [state, edge] = path.back();
    if (edge == dfa.states[state].edges.size()) {
      order.push_back(state);
      path.pop_back();
      continue;
    }
    ++path.back().second;
    const int to = dfa.states[state].edges[edge].to;
    if (!seen[to]) path.emplace_back(to, 0);
    seen[to] = true;
  }
  return order;
}

std::vector<bool> live_states(const Dfa& dfa) {
  std::vector<std::vector<int>> sources(dfa.states.size());
  std::vector<int> pending;
  for (int from = 0; from < std::ssize(dfa.states); ++from) {
    for (const Dfa::Edge& edge : dfa.states[from].edges) sources[edge.to].push_back(from);
    if (dfa.states[from].final) pending.push_back(from);
  }
  std::vector<bool> live(dfa.states.size());
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (live[state]) continue;
    live[state] = true;
    pending.insert(pending.end(), sources[state].begin(), sources[state].end());
  }
  return live;
}

// Numbers pairs in the order that they are first seen.
class Pairs {
 public:
  int operator()(int a, int b) {
    const uint64_t key = uint64_t{static_cast<uint32_t>(a)} << 32 | static_cast<uint32_t>(b);
    const auto [place, is_new] = numbers_.try_emplace(key, static_cast<int>(list.size()));
    if (is_new) list.emplace_back(a, b);
    return place->second;
  }

  std::vector<std::pair<int, int>> list;

 private:
  std::unordered_map<uint64_t, int> numbers_;
};

// Runs both automata at once. `wanted` says which texts to keep, from who accepts them.
Dfa combine(const Dfa& a, const Dfa& b, bool (*wanted)(bool, bool), Budget& budget) {
  static const Dfa::State dead;
  Dfa result;
  Pairs pairs;
  pairs(a.empty() ? -1 : 0, b.empty() ? -1 : 0);
  while (result.states.size() < pairs.list.size()) {
    const auto [in_a, in_b] = pairs.list[result.states.size()];
    const Dfa::State& left = in_a < 0 ? dead : a.states[in_a];
    const Dfa::State& right = in_b < 0 ? dead : b.states[in_b];
    budget.spend(state_steps + 24 * (left.edges.size() + right.edges.size()));
    Dfa::State state{.final = wanted(left.final, right.final)};
    auto x = left.edges.begin();
    auto y = right.edges.begin();
    for (char32_t first = 0; first <= last_character;) {
      char32_t last = last_character;
      const auto target = [&](auto& edge, const Dfa::State& of) {
        while (edge != of.edges.end() && edge->last < first) ++edge;
        if (edge == of.edges.end()) return -1;
        last = std::min<char32_t>(last, edge->first > first ? edge->first - 1 : edge->last);
        return edge->first > first ? -1 : edge->to;
      };
      const int to_a = target(x, left);
      const int to_b = target(y, right);
      if (wanted(to_a >= 0, to_b >= 0) || wanted(to_a >= 0, false)) {
        state.add(first, last, pairs(to_a, to_b));
      }
      first = last + 1;
    }
    result.states.push_back(std::move(state));
  }
  return reduced(std::move(result), budget);
}

}  // namespace

void Count::narrow(const Count& other) {
  min = std::max(min, other.min);
  max = std::min(max, other.max);
}

void Dfa::State::add(char32_t first, char32_t last, int to) {
  if (!edges.empty() && edges.back().to == to && edges.back().last + 1 == first) {
    edges.back().last = last;
  } else {
    edges.push_back({first, last, to});
  }
}

int Dfa::next(int state, char32_t symbol) const {
  const std::vector<Edge>& edges = states[state].edges;
  const auto edge = std::ranges::lower_bound(edges, symbol, {}, &Edge::last);
  return edge != edges.end() && edge->first <= symbol ? edge->to : -1;
}

bool Dfa::accepts(std::string_view utf8) const {
  int state = empty() ? -1 : 0;
  utf8::for_each(utf8, [&](char32_t code, std::string_view) {
    if (state >= 0) state = next(state, code);
  });
  return state >= 0 && states[state].final;
}

Dfa reduced(Dfa dfa, Budget& budget) {
  if (dfa.empty()) return dfa;
  const std::vector<bool> live = live_states(dfa);
  if (!live[0]) return {};
  for (Dfa::State& state : dfa.states) {
    budget.spend(state_steps + 16 * state.edges.size());
    std::erase_if(state.edges, [&](const Dfa::Edge& edge) { return !live[edge.to]; });
  }

  // One pass from the ends finds all that are alike, unless they lie on long cycles.
  std::vector<int> same_as(dfa.states.size(), -1);
  std::vector<int> kept;
  std::map<Dfa::State, int> known;
  for (const int state : post_order(dfa)) {
    Dfa::State form{.final = dfa.states[state].final};
    for (const auto& [first, last, to] : dfa.states[state].edges) {
      form.add(first, last, to == state ? -1 : same_as[to] < 0 ? to : same_as[to]);
    }
    same_as[state] = known.try_emplace(std::move(form), state).first->second;
    if (same_as[state] == state) kept.push_back(state);
  }
  std::ranges::reverse(kept);
  std::iter_swap(kept.begin(), std::ranges::find(kept, same_as[0]));

  std::vector<int> number(dfa.states.size());
  for (int i = 0; i < std::ssize(kept); ++i) number[kept[i]] = i;
  Dfa result;
  for (const int old : kept) {
    Dfa::State& state = result.states.emplace_back(Dfa::State{.final = dfa.states[old].final});
    for (const auto& [first, last, to] : dfa.states[old].edges) {
      state.add(first, last, number[same_as[to]]);
    }
  }
  return result;
}

Dfa any_text() { return {{{.edges = {{0, last_character, 0}}, .final = true}}}; }

Dfa one_of(std::span<const std::string> texts, Budget& budget) {
  std::vector<std::string_view> sorted(texts.begin(), texts.end());
  std::ranges::sort(sorted);
  Dfa tree{std::vector<Dfa::State>(1)};
  for (const std::string_view text : sorted) {
    budget.spend(32 + 4 * text.size());
    int state = 0;
    utf8::for_each(text, [&](char32_t code, std::string_view) {
      if (tree.next(state, code) < 0) {
        budget.spend(state_steps);
        tree.states[state].edges.push_back({code, code, static_cast<int>(tree.states.size())});
        tree.states.emplace_back();
      }
      state = tree.states[state].edges.back().to;
    });
    tree.states[state].final = true;
  }
  return reduced(std::move(tree), budget);
}

Dfa both(const Dfa& a, const Dfa& b, Budget& budget) {
  return combine(a, b, [](bool x, bool y) { return x && y; }, budget);
}

Dfa either(const Dfa& a, const Dfa& b, Budget& budget) {
  if (a.empty() || b.empty()) {
    budget.spend(state_steps * (a.states.size() + b.states.size()) / 2);
    return a.empty() ? b : a;
  }
  return combine(a, b, [](bool x, bool y) { return x || y; }, budget);
}

Dfa without(const Dfa& a, const Dfa& b, Budget& budget) {
  return combine(a, b, [](bool x, bool y) { return x && !y; }, budget);
}

Dfa with_length(const Dfa& dfa, Count length, Budget& budget) {
  constexpr int64_t always_offered = 256;
  constexpr size_t many_states = 1024;
  if (dfa.empty() || length.empty()) return {};
  const bool open = length.max == unlimited;
  if (open && length.min == 0) return dfa;

  Dfa result;
  Pairs pairs;  // Of a state and a length, so the shorter come first.
  pairs(0, 0);
  bool found = false;
  while (result.states.size() < pairs.list.size()) {
    const auto [from, size] = pairs.list[result.states.size()];
    const Dfa::State& old = dfa.states[from];
    budget.spend(state_steps + 24 * old.edges.size());
    Dfa::State state{.final = old.final && size >= length.min};
    found = found || state.final;
    const bool enough = found && size >= always_offered && pairs.list.size() > many_states;
    if (open || (size < length.max && !enough)) {
      const int next_size = open && size == length.min ? size : size + 1;
      for (const auto& [first, last, to] : old.edges) state.add(first, last, pairs(to, next_size));
    }
    result.states.push_back(std::move(state));
  }
  return reduced(std::move(result), budget);
}

std::vector<int64_t> count_texts(const Dfa& dfa) {
  // A state that is not counted yet lies on a cycle with the one that leads to it.
  std::vector<int64_t> counts(dfa.states.size(), unlimited);
  for (const int state : post_order(dfa)) {
    int64_t sum = dfa.states[state].final;
    for (const auto& [first, last, to] : dfa.states[state].edges) {
      sum = std::min(unlimited, sum + (last - first + 1) * counts[to]);
    }
    counts[state] = sum;
  }
  return counts;
}

}  // namespace lockstep::grammar
