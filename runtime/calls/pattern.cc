#include "runtime/calls/pattern.h"

#include <algorithm>
#include <iterator>

namespace lockstep::chat {
namespace {

using Kind = Part::Kind;

int add(Graph& graph, Graph::Step step) {
  graph.steps.push_back(std::move(step));
  return static_cast<int>(graph.steps.size()) - 1;
}

int lay_out(Graph& graph, const Pattern& pattern, int next);

/// Returns the part's first step.
int lay_out_part(Graph& graph, const Part& part, int next) {
  if (part.branches.empty()) return add(graph, {part.kind, part.text, {next}});
  const int fork = add(graph, {Kind::either, {}, {}});
  int first = fork;
  std::vector<int> ways;
  if (part.kind == Kind::calls) {
    first = lay_out(graph, part.branches[0], fork);
    ways.push_back(lay_out(graph, part.branches[1], first));
  } else {
    for (const Pattern& branch : part.branches) {
      ways.push_back(lay_out(graph, branch, part.kind == Kind::parameters ? fork : next));
    }
  }
  if (part.kind != Kind::either) ways.push_back(next);
  graph.steps[fork].next = std::move(ways);
  return first;
}

int lay_out(Graph& graph, const Pattern& pattern, int next) {
  for (size_t left = pattern.size(); left > 0; --left) {
    next = lay_out_part(graph, pattern[left - 1], next);
  }
  return next;
}

}  // namespace

void Graph::reach(int step, std::vector<int>& found) const {
  const Kind kind = steps[step].kind;
  if (kind != Kind::either) found.push_back(step);
  if (kind != Kind::either && kind != Kind::gap && kind != Kind::word) return;
  for (const int next : steps[step].next) reach(next, found);
}

const Graph::Step* Graph::find(Kind kind) const {
  const auto found = std::ranges::find(steps, kind, &Step::kind);
  return found == steps.end() ? nullptr : &*found;
}

Graph graph_of(const Pattern& pattern) {
  Graph graph;
  graph.start = lay_out(graph, pattern, add(graph, {Kind::end, {}, {}}));
  std::vector<int> first;
  graph.reach(graph.start, first);
  for (const int step : first) {
    const std::string_view opener =
        graph.steps[step].kind == Kind::object ? "{" : graph.steps[step].text;
    if (std::ranges::count(graph.openers, opener) == 0) graph.openers.push_back(opener);
  }
  return graph;
}

}  // namespace lockstep::chat
