// A token that stays inside one automaton is sorted once, when the masks compile. One that leaves
// it is parsed at each step. So small rules are inlined, and recursion becomes a loop where it can.

#include "runtime/grammar/ebnf/ebnf_rules.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/grammar/ebnf/ebnf_parser.h"
#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/regex/spelling.h"
#include "runtime/grammar/schema/notation.h"

namespace lockstep::grammar {
namespace {

using Kind = Regex::Kind;

// In sizes, as `size_of` gives them.
constexpr int64_t always_inlined = 8;
constexpr int64_t max_inlined = 1000;  // For all of a rule's uses together.

std::optional<int> callee(const Regex& regex) {
  if (regex.characters.empty() || regex.characters[0].first < first_call) return std::nullopt;
  return regex.characters[0].first - first_call;
}

// `visit` may replace the call.
void for_each_call(Regex& regex, const auto& visit) {
  if (const auto rule = callee(regex)) return visit(regex, *rule);
  for (Regex& part : regex.parts) for_each_call(part, visit);
}

// Roughly its automaton's, up to a little past `max_inlined`.
int64_t size_of(const Regex& regex) {
  int64_t size = 0;
  for (const Regex& part : regex.parts) size += size_of(part);
  const auto [min, max] = regex.count;
  if (regex.kind == Kind::repeat) size *= std::max<int64_t>(max == unlimited ? min + 1 : max, 1);
  return std::min(1 + size + std::ssize(regex.characters) / 16, max_inlined + 1);
}

enum class Side { start, end };
enum class Keep { recursive, others };

// Keeps the alternatives that have a call of `rule` at that side, less the call, or else keeps the
// others. Returns whether there is any such call.
bool divide(Regex& regex, int rule, Side side, Keep keep) {
  if (callee(regex) == rule) {
    regex = keep == Keep::recursive ? Regex() : Regex::any_of({});
    return true;
  }
  if (regex.kind == Kind::choice) {
    bool found = false;
    for (Regex& part : std::exchange(regex.parts, {})) {
      const bool recurs = divide(part, rule, side, keep);
      if (recurs || keep == Keep::others) regex.parts.push_back(std::move(part));
      found = found || recurs;
    }
    return found;
  }
  if (regex.parts.empty() || (regex.kind == Kind::repeat && regex.count.max != 1)) return false;
  if (keep == Keep::recursive) regex.count.min = 1;
  return divide(side == Side::start ? regex.parts.front() : regex.parts.back(), rule, side, keep);
}

// `r ::= a r | b` becomes `a* b`, and `r ::= r a | b` becomes `b a*`.
void make_loops(Regex& body, int rule) {
  for (const Side side : {Side::end, Side::start}) {
    Regex beside = body;
    if (!divide(beside, rule, side, Keep::recursive)) continue;
    divide(body, rule, side, Keep::others);
    Regex looped;
    looped.parts.push_back(Regex::repeated(std::move(beside), {}));
    looped.parts.push_back(std::move(body));
    if (side == Side::start) std::ranges::reverse(looped.parts);
    body = std::move(looped);
  }
}

class RuleMaker {
 public:
  RuleMaker(std::vector<Regex> bodies, Budget& budget)
      : budget_(budget), bodies_(std::move(bodies)), nullable_(bodies_.size()) {}

  Rules rules() {
    simplify();
    for (bool grew = true; std::exchange(grew, false);) {
      for (const int rule : order_) {
        if (!nullable_[rule] && matches_empty(bodies_[rule])) nullable_[rule] = grew = true;
      }
    }
    // The root is a rule apart, since no other may match the empty text.
    Rules rules;
    std::vector<int> sources{0};
    std::map<int, char32_t> symbols;
    while (rules.size() < sources.size()) {
      Regex body = bodies_[sources[rules.size()]];
      for_each_call(body, [&](Regex& call, int rule) {
        const auto [place, is_new] = symbols.try_emplace(rule, first_call + sources.size());
        if (is_new) sources.push_back(rule);
        call = Regex::any_of({{place->second, place->second}});
        if (nullable_[rule]) call = Regex::repeated(std::move(call), {.max = 1});
      });
      Dfa texts = matching(body, budget_);
      if (!rules.empty()) texts = without_empty(texts, budget_);
      rules.push_back({.leaf = as_utf8(texts, budget_), .followers = {""}});
    }
    rules[0].followers.clear();
    drop_endless_calls(rules);
    return rules;
  }

 private:
  // Each rule that the root reaches, after those that it calls, but for cycles.
  void simplify() {
    std::vector<int64_t> uses(bodies_.size());
    std::vector<bool> seen(bodies_.size());
    for (std::vector<std::pair<int, bool>> pending{{0, false}}; !pending.empty();) {
      const auto [rule, is_leaving] = pending.back();
      pending.pop_back();
      if (is_leaving) order_.push_back(rule);
      if (seen[rule]) continue;
      seen[rule] = true;
      pending.emplace_back(rule, true);
      for_each_call(bodies_[rule], [&](Regex&, int other) {
        ++uses[other];
        pending.emplace_back(other, false);
      });
    }
    std::vector<int64_t> inlined_size(bodies_.size());  // 0 for one that is called.
    for (const int rule : order_) {
      for_each_call(bodies_[rule], [&](Regex& call, int other) {
        budget_.spend(state_steps * inlined_size[other]);
        if (inlined_size[other] > 0) call = bodies_[other];
      });
      make_loops(bodies_[rule], rule);
      const int64_t size = size_of(bodies_[rule]);
      if (size <= always_inlined || size * uses[rule] <= max_inlined) inlined_size[rule] = size;
    }
  }

  bool matches_empty(const Regex& regex) const {
    budget_.spend(4);
    if (const auto rule = callee(regex)) return nullable_[*rule];
    const auto part_does = [&](const Regex& part) { return matches_empty(part); };
    if (regex.kind == Kind::sequence) return std::ranges::all_of(regex.parts, part_does);
    return (regex.kind == Kind::repeat && regex.count.min == 0) ||
           std::ranges::any_of(regex.parts, part_does);
  }

  // Such as that of `r ::= "(" r ")"`, which has no text.
  void drop_endless_calls(Rules& rules) const {
    std::vector<bool> ends(rules.size());
    const auto passable = [&](Dfa dfa) {
      for (Dfa::State& state : dfa.states) {
        budget_.spend(state_steps);
        for (const auto& [first, last, to] : std::exchange(state.edges, {})) {
          if (first < first_call) state.add(first, last, to);
          for (char32_t call = std::max(first, first_call); call <= last; ++call) {
            budget_.spend(16);
            if (ends[call - first_call]) state.add(call, call, to);
          }
        }
      }
      return reduced(std::move(dfa), budget_);
    };
    for (bool grew = true; std::exchange(grew, false);) {
      for (size_t rule = rules.size(); rule-- > 0;) {
        budget_.spend(1);
        if (!ends[rule] && !passable(rules[rule].leaf).empty()) ends[rule] = grew = true;
      }
    }
    for (Rule& rule : rules) rule.leaf = passable(std::move(rule.leaf));
  }

  Budget& budget_;
  std::vector<Regex> bodies_;
  std::vector<bool> nullable_;
  std::vector<int> order_;
};

}  // namespace

Rules ebnf_rules(std::string_view source, Budget& budget) {
  return RuleMaker(parse_ebnf(source, budget), budget).rules();
}

}  // namespace lockstep::grammar
