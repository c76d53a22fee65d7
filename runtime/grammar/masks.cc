#include "runtime/grammar/masks.h"

#include <grammar_builder.h>

#include <algorithm>

#include "runtime/grammar/xgrammar_unit.h"

namespace lockstep::grammar {
namespace {

using xgrammar::AdaptiveTokenMask;
using xgrammar::FSM;
using xgrammar::FSMEdge;

constexpr size_t max_mask_bytes = size_t{256} << 20;

xgrammar::FSMWithStartEnd leaf_machine(const Dfa& dfa) {
  FSM machine(static_cast<int>(dfa.states.size()));
  std::vector<int32_t> ends;
  for (int state = 0; state < std::ssize(dfa.states); ++state) {
    for (const auto& [first, last, to] : dfa.states[state].edges) {
      machine.AddEdge(state, to, static_cast<int32_t>(first), static_cast<int32_t>(last));
    }
    if (dfa.states[state].final) ends.push_back(state);
  }
  return {machine, 0, ends};
}

// `repeats` is the table that XGrammar shares among rules: a rule, a minimum and a maximum.
xgrammar::FSMWithStartEnd network_machine(const Rule& rule, std::vector<int32_t>& repeats) {
  using Kind = Rule::Edge::Kind;
  FSM machine(static_cast<int>(rule.network.size()));
  for (int state = 0; state < std::ssize(rule.network); ++state) {
    for (const auto& [kind, to, value, times] : rule.network[state]) {
      if (kind == Kind::byte) {
        machine.AddEdge(state, to, value, value);
      } else if (kind == Kind::skip) {
        machine.AddEpsilonEdge(state, to);
      } else if (times.max == 1) {
        machine.AddRuleEdge(state, to, value);
      } else {
        const int counter = machine.AddState();  // It may have no other edge.
        machine.AddEpsilonEdge(state, counter);
        machine.GetEdges(counter).emplace_back(FSMEdge::kRepeatRef, repeats.size(), to);
        repeats.insert(repeats.end(),
                       {value, static_cast<int32_t>(times.min), static_cast<int32_t>(times.max)});
      }
    }
  }
  // XGrammar would lose count of a repeated rule that ends in a call.
  const int end = machine.AddState();
  machine.AddEpsilonEdge(Rule::end, end);
  return {machine, Rule::start, {end}};
}

xgrammar::Grammar to_xgrammar(const Rules& rules) {
  // The parser runs the machines. It reads a rule's body only to see whether it is a character.
  xgrammar::GrammarBuilder builder;
  const int32_t character = builder.AddCharacterClass({});
  const int32_t other = builder.AddEmptyStr();
  for (size_t i = 0; i < rules.size(); ++i) {
    builder.AddRule(std::to_string(i), rules[i].is_character ? character : other);
  }
  xgrammar::Grammar grammar = builder.Get(0);

  std::vector<int32_t> repeats;
  for (const Rule& rule : rules) {
    auto machine = !rule.is_leaf()     ? network_machine(rule, repeats)
                   : rule.leaf.empty() ? xgrammar::FSMWithStartEnd(FSM(1), 0, {})
                                       : leaf_machine(rule.leaf);
    const xgrammar::CompactFSMWithStartEnd compact = machine.ToCompact();
    grammar->per_rule_fsms.emplace_back(xgrammar::CompactFSMWithStartEndWithSize(
        compact, static_cast<int>(compact.GetFsm().GetNumEdges()), compact.NumStates()));
  }
  grammar->complete_fsm = FSM().ToCompact();
  grammar->complete_fsm.SetEdgeAuxData(std::move(repeats));
  grammar->optimized = true;
  return grammar;
}

// Finds a leaf's masks with a table. A pattern with a length has hundreds of states that take most
// of the vocabulary, and XGrammar would run its whole parser over each byte of each token.
class LeafMasks {
 public:
  LeafMasks(const Rule& rule, const Vocabulary& vocabulary, Budget& budget)
      : rule_(rule), vocabulary_(vocabulary), budget_(budget) {
    std::array<bool, 257> starts_class{};
    for (const Dfa::State& state : rule.leaf.states) {
      for (const Dfa::Edge& edge : state.edges) {
        starts_class[edge.first] = starts_class[edge.last + 1] = true;
      }
    }
    for (int byte = 1; byte < 256; ++byte)
      class_of_[byte] = class_of_[byte - 1] + starts_class[byte];
    classes_ = class_of_[255] + 1;
    budget.spend(16 * classes_ * std::ssize(rule.leaf.states));
    next_.resize(classes_ * rule.leaf.states.size(), -1);
    for (size_t state = 0; state < rule.leaf.states.size(); ++state) {
      for (const auto& [first, last, to] : rule.leaf.states[state].edges) {
        int* row = &next_[state * classes_];
        std::fill(row + class_of_[first], row + class_of_[last] + 1, to);
      }
    }
  }

  AdaptiveTokenMask of(int state) {
    accepted_.clear();
    uncertain_.clear();
    for (const Dfa::Edge& edge : rule_.leaf.states[state].edges) {
      try_tokens(state, vocabulary_.first_with_byte[edge.first],
                 vocabulary_.first_with_byte[edge.last + 1]);
    }
    return {static_cast<size_t>(vocabulary_.size()), vocabulary_.index.GetSortedDecodedVocab(),
            accepted_, uncertain_};
  }

 private:
  // Whether these bytes, of which the leaf takes `taken`, might end it and go on in its caller.
  bool may_leave(std::string_view bytes, int taken) const {
    for (int i = 1; i <= taken; ++i) {
      if (!rule_.leaf.states[path_[i]].final) continue;
      const std::string_view rest = bytes.substr(i);
      for (const std::string_view follower : rule_.followers) {
        if (rest.starts_with(follower) || follower.starts_with(rest)) return true;
      }
    }
    return false;
  }

  void try_tokens(int state, int place, int end) {
    const auto& sorted = vocabulary_.index.GetSortedDecodedVocab();
    const auto& extensions_end = vocabulary_.index.GetTrieSubtreeNodesRange();
    const std::vector<int>& shared = vocabulary_.shared_with_previous;
    int64_t steps = 0;
    int taken = 0;
    while (place < end) {
      const std::string_view token = sorted[place].second;
      const int size = static_cast<int>(token.size());
      if (size >= std::ssize(path_)) path_.resize(size + 1);
      path_[0] = state;
      for (taken = std::min(taken, shared[place]); taken < size; ++taken, ++steps) {
        const int to =
            next_[path_[taken] * classes_ + class_of_[static_cast<uint8_t>(token[taken])]];
        if (to < 0) break;
        path_[taken + 1] = to;
      }
      steps += 4;
      if (taken == size) {
        accepted_.push_back(place++);
      } else if (may_leave(token.substr(0, taken + 1), taken)) {
        if (may_leave(token, taken)) uncertain_.push_back(place);
        ++place;
      } else {
        do {
          place = extensions_end[place];
          ++steps;
        } while (place < end && shared[place] > taken);
      }
    }
    budget_.spend(steps);
  }

  const Rule& rule_;
  const Vocabulary& vocabulary_;
  Budget& budget_;
  std::array<int, 256> class_of_{};
  int classes_ = 0;
  std::vector<int> next_;
  std::vector<int> path_;  // The state after each byte of the latest token.
  std::vector<int32_t> accepted_;
  std::vector<int32_t> uncertain_;
};

}  // namespace

Masks compile_masks(const Rules& rules, const Vocabulary& vocabulary, Budget& budget) {
  auto compiled = std::make_shared<xgrammar::CompiledGrammar::Impl>();
  compiled->grammar = to_xgrammar(rules);
  compiled->tokenizer_info = vocabulary.index;
  size_t bytes = 0;
  for (int rule = 0; rule < std::ssize(rules); ++rule) {
    const auto& machine = compiled->grammar->per_rule_fsms[rule]->GetFsm();
    std::optional<LeafMasks> leaf;
    if (rules[rule].is_leaf()) leaf.emplace(rules[rule], vocabulary, budget);
    for (int state = 0; state < machine.NumStates(); ++state) {
      if (!machine.IsScanableState(state)) continue;
      const xgrammar::ParserState key(rule, compiled->grammar->GetRule(rule).body_expr_id, state,
                                      xgrammar::ParserState::kNoPrevInputPos);
      // XGrammar sets up a parser for each state, with an entry for each rule.
      budget.spend(leaf ? 500 : 5000 + 4 * std::ssize(rules) + machine.NumStates() / 64);
      AdaptiveTokenMask mask = leaf ? leaf->of(state) : xgrammar::mask_of(*compiled, key);
      bytes += 2 * sizeof(mask) + MemorySize(mask);
      if (bytes > max_mask_bytes) budget.overrun();
      compiled->adaptive_token_mask_cache.emplace(key, std::move(mask));
    }
  }
  xgrammar::PopulateRepeatInteriorBitsets(compiled->grammar, vocabulary.index,
                                          &compiled->adaptive_token_mask_cache);
  return {xgrammar::CompiledGrammar(compiled), bytes};
}

}  // namespace lockstep::grammar
