#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

bool remove_dead_ends(Rules& rules) {
  using Kind = Rule::Edge::Kind;
  struct Place {
    int rule;
    int state;
  };
  struct State {
    bool live = false;
    std::vector<std::pair<int, const Rule::Edge*>> incoming;
  };
  std::vector<std::vector<State>> states(rules.size());
  std::vector<Place> found;
  for (int rule = 0; rule < std::ssize(rules); ++rule) {
    const auto& network = rules[rule].network;
    states[rule].resize(std::max<size_t>(network.size(), 1));
    for (int from = 0; from < std::ssize(network); ++from) {
      for (const Rule::Edge& edge : network[from]) {
        states[rule][edge.to].incoming.emplace_back(from, &edge);
      }
    }
    if (!network.empty()) found.push_back({rule, Rule::end});
    if (!rules[rule].leaf.empty()) found.push_back({rule, Rule::start});
  }
  const auto passable = [&](const Rule::Edge& edge) {
    return edge.kind != Kind::call || states[edge.value][Rule::start].live;
  };

  // Backwards from the ends. A call waits until its rule is known to have a text.
  std::vector<std::vector<Place>> waiting(rules.size());
  while (!found.empty()) {
    const auto [rule, state] = found.back();
    found.pop_back();
    if (states[rule][state].live) continue;
    states[rule][state].live = true;
    if (state == Rule::start) found.insert(found.end(), waiting[rule].begin(), waiting[rule].end());
    for (const auto& [from, edge] : states[rule][state].incoming) {
      (passable(*edge) ? found : waiting[edge->value]).push_back({rule, from});
    }
  }

  for (size_t rule = 0; rule < rules.size(); ++rule) {
    for (std::vector<Rule::Edge>& edges : rules[rule].network) {
      std::erase_if(edges, [&](const Rule::Edge& edge) {
        return !passable(edge) || !states[rule][edge.to].live;
      });
    }
  }
  return states[0][Rule::start].live;
}

}  // namespace lockstep::grammar
