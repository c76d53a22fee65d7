#pragma once

#include <compare>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/grammar/budget.h"

namespace lockstep::grammar {

inline constexpr char32_t last_character = 0x10FFFF;
// In a grammar's automata, `first_call + i` stands for a text of rule i.
inline constexpr char32_t first_call = last_character + 1;
inline constexpr int64_t unlimited = std::numeric_limits<int32_t>::max();

// How many there may be of something.
struct Count {
  int64_t min = 0;
  int64_t max = unlimited;

  void narrow(const Count& other);
  bool empty() const { return min > max; }
};

// A set of texts, as a deterministic automaton over characters or over bytes. It starts in state
// 0, and the empty set has no states. In what these functions return, every state leads to a text.
struct Dfa {
  struct Edge {
    char32_t first;
    char32_t last;
    int to;
    auto operator<=>(const Edge&) const = default;
  };
  struct State {
    std::vector<Edge> edges;  // Sorted, and apart.
    bool final = false;

    // Appends an edge, or extends the last.
    void add(char32_t first, char32_t last, int to);
    auto operator<=>(const State&) const = default;
  };

  bool empty() const { return states.empty(); }
  // -1 if there is no such edge.
  int next(int state, char32_t symbol) const;
  // For an automaton over characters.
  bool accepts(std::string_view utf8) const;
  auto operator<=>(const Dfa&) const = default;

  std::vector<State> states;
};

// What a state costs to build and keep, in a budget's steps.
inline constexpr int64_t state_steps = 200;

// Drops the states that lead nowhere, and merges most of those that are alike.
Dfa reduced(Dfa dfa, Budget& budget);

Dfa any_text();
// Each of `texts` must be valid UTF-8.
Dfa one_of(std::span<const std::string> texts, Budget& budget);
Dfa both(const Dfa& a, const Dfa& b, Budget& budget);
Dfa either(const Dfa& a, const Dfa& b, Budget& budget);
Dfa without(const Dfa& a, const Dfa& b, Budget& budget);
// Each length needs its own states, so where they are many, a maximum above 256 is lowered.
Dfa with_length(const Dfa& dfa, Count length, Budget& budget);

// For each state, how many texts go on from it, or `unlimited`.
std::vector<int64_t> count_texts(const Dfa& dfa);

}  // namespace lockstep::grammar
