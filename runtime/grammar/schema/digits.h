#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/grammar/schema/numbers.h"

namespace lockstep::grammar {

// Of a number's magnitude.
struct Digits {
  explicit Digits(Number value) : whole(decimal(std::abs(value))) {
    if (const size_t point = whole.find('.'); point != std::string::npos) {
      fraction = whole.substr(point + 1);
      whole.resize(point);
    }
  }

  std::string whole;
  std::string fraction;
};

using Key = std::array<int64_t, 3>;

// The automaton over decimal texts whose states are the keys that `step` reaches.
inline Dfa explore(Key start, const std::function<std::optional<Key>(Key, char)>& step,
                   const std::function<bool(Key)>& final, Budget& budget) {
  std::vector<Key> keys{start};
  std::map<Key, int> numbers{{start, 0}};
  Dfa dfa;
  while (dfa.states.size() < keys.size()) {
    budget.spend(4 * state_steps);
    const Key key = keys[dfa.states.size()];
    Dfa::State state{.final = final(key)};
    for (const char symbol : std::string_view("-.0123456789")) {
      const std::optional<Key> next = step(key, symbol);
      if (!next) continue;
      const auto [place, is_new] = numbers.try_emplace(*next, keys.size());
      if (is_new) keys.push_back(*next);
      state.add(symbol, symbol, place->second);
    }
    dfa.states.push_back(std::move(state));
  }
  return reduced(std::move(dfa), budget);
}

}  // namespace lockstep::grammar
