#pragma once

#include <string>
#include <vector>

#include "runtime/grammar/regex/automaton.h"

namespace lockstep::grammar {

// One rule of a context-free grammar over bytes: a leaf, or a network that may call other rules.
// Only the root may match the empty text, and no rule calls the root.
struct Rule {
  struct Edge {
    enum class Kind { byte, skip, call };

    Kind kind;
    int to;
    int value = 0;      // The byte, or the rule.
    Count times{1, 1};  // Of a call. At least once.
  };
  static constexpr int start = 0;
  static constexpr int end = 1;

  bool is_leaf() const { return network.empty(); }

  std::vector<std::vector<Edge>> network;  // The edges of each state.

  Dfa leaf;  // It may have calls too, but only of rules that have a text.
  // Whatever comes after the leaf starts with one of these.
  std::vector<std::string> followers;
  // The leaf is one character. It is only ever repeated, up to a byte that cannot begin it.
  bool is_character = false;
};

// The first is the root.
using Rules = std::vector<Rule>;

// Removes each edge past which no text could be finished. Returns false if there is no text at all.
bool remove_dead_ends(Rules& rules);

}  // namespace lockstep::grammar
