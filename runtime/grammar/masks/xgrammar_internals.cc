// The one file that knows XGrammar's insides. Its public compiler takes no automata, and works out
// every mask in one call that no budget can stop. So its compiled form is filled in here.

#include <compiled_grammar_impl.h>
#include <grammar_builder.h>

#include <algorithm>
#include <bitset>
#include <utility>

#include "runtime/grammar/masks/masks.h"
#include "runtime/grammar/masks/token_classes.h"

// XGRAMMAR_LOG_CUSTOMIZE asks for these two, so that it never prints.
void xgrammar::LogFatalImpl(const std::string&, int, const std::string& message) {
  throw std::runtime_error("XGrammar: " + message);
}
void xgrammar::LogMessageImpl(const std::string&, int, int, const std::string&) {}

namespace lockstep::grammar {
namespace {

using xgrammar::FSM;
using xgrammar::FSMEdge;

constexpr size_t max_mask_bytes = size_t{256} << 20;

xgrammar::FSMWithStartEnd leaf_machine(const Dfa& dfa) {
  FSM machine(static_cast<int>(dfa.states.size()));
  std::vector<int32_t> ends;
  for (int state = 0; state < std::ssize(dfa.states); ++state) {
    for (const auto& [first, last, to] : dfa.states[state].edges) {
      if (first < first_call) {
        machine.AddEdge(state, to, static_cast<int32_t>(first), static_cast<int32_t>(last));
      }
      for (char32_t call = std::max(first, first_call); call <= last; ++call) {
        machine.AddRuleEdge(state, to, static_cast<int32_t>(call - first_call));
      }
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

bool has_call(const Dfa::State& state) {
  return !state.edges.empty() && state.edges.back().first >= first_call;
}

// Reads a leaf with a table. A pattern with a length has hundreds of states that take most of the
// vocabulary, and a parser would be slow over each byte of each token.
class LeafReader {
 public:
  LeafReader(const Rule& rule, Budget& budget) : rule_(rule) {
    std::array<bool, 257> starts_class{};
    for (const Dfa::State& state : rule.leaf.states) {
      for (const Dfa::Edge& edge : state.edges) {
        if (edge.first < first_call) starts_class[edge.first] = starts_class[edge.last + 1] = true;
      }
    }
    for (int byte = 1; byte < 256; ++byte)
      class_of_[byte] = class_of_[byte - 1] + starts_class[byte];
    classes_ = class_of_[255] + 1;
    budget.spend(16 * classes_ * std::ssize(rule.leaf.states));
    next_.resize(classes_ * rule.leaf.states.size(), -1);
    for (size_t state = 0; state < rule.leaf.states.size(); ++state) {
      for (const auto& [first, last, to] : rule.leaf.states[state].edges) {
        if (first >= first_call) break;
        int* row = &next_[state * classes_];
        std::fill(row + class_of_[first], row + class_of_[last] + 1, to);
      }
    }
  }

  void classify(int state, const Vocabulary& vocabulary, TokenClasses& tokens) {
    path_.resize(vocabulary.longest + 1);
    path_[0] = state;
    for (const Dfa::Edge& edge : rule_.leaf.states[state].edges) {
      if (edge.first >= first_call) break;
      tokens.add(vocabulary, static_cast<int>(edge.first), static_cast<int>(edge.last), *this);
    }
  }

  bool read(int taken, uint8_t byte) {
    path_[taken + 1] = next_[path_[taken] * classes_ + class_of_[byte]];
    return path_[taken + 1] >= 0;
  }

  bool may_leave(std::string_view bytes, int taken) const {
    for (int i = 1; i <= taken; ++i) {
      const Dfa::State& state = rule_.leaf.states[path_[i]];
      if (has_call(state)) return true;
      if (!state.final) continue;
      const std::string_view rest = bytes.substr(i);
      for (const std::string_view follower : rule_.followers) {
        if (rest.starts_with(follower) || follower.starts_with(rest)) return true;
      }
    }
    return false;
  }

 private:
  const Rule& rule_;
  std::array<int, 256> class_of_{};
  int classes_ = 0;
  std::vector<int> next_;
  std::vector<int> path_;  // The state after each byte of the latest token.
};

struct Parser : xgrammar::EarleyParser {
  using EarleyParser::EarleyParser;

  // How many ways to go on it holds.
  int64_t items() const {
    const auto latest = [](const auto& rows) { return rows[rows.size() - 1].size(); };
    return latest(scanable_state_history_) + latest(rule_id_to_completable_states_);
  }
};

// Reads on from one state of a rule, and into the rules that it calls, with XGrammar's parser.
class NetworkReader {
 public:
  NetworkReader(const xgrammar::Grammar& grammar, const xgrammar::ParserState& state)
      : parser_(grammar, state), has_caller_(state.rule_id != grammar->GetRootRuleId()) {}

  void classify(std::span<const Rule::Edge> edges, const Vocabulary& vocabulary,
                TokenClasses& tokens) {
    std::bitset<256> begins;
    for (const Rule::Edge& edge : edges) {
      if (edge.kind == Rule::Edge::Kind::byte) begins.set(edge.value);
    }
    for (int byte = 0; byte < 256; ++byte) {
      if (begins[byte]) tokens.add(vocabulary, byte, byte, *this);
    }
  }

  // Follows into its calls the tokens that a leaf's table could not decide.
  void settle(const Vocabulary& vocabulary, TokenClasses& tokens, Budget& budget) {
    const auto decided = std::ssize(tokens.accepted);
    std::string_view taken;
    for (const int32_t place : std::exchange(tokens.uncertain, {})) {
      const std::string_view token = vocabulary.index.GetSortedDecodedVocab()[place].second;
      int size = static_cast<int>(std::ranges::mismatch(token, taken).in1 - token.begin());
      for (; size < std::ssize(token); ++size) {
        const bool fits = read(size, token[size]);
        budget.spend(fits ? 32 * (1 + parser_.items()) : 8 + 2 * parser_.items());
        if (!fits) break;
      }
      taken = token.substr(0, size);
      if (taken == token) {
        tokens.accepted.push_back(place);
      } else if (may_leave(token, size)) {
        tokens.uncertain.push_back(place);
      }
    }
    std::ranges::inplace_merge(tokens.accepted, tokens.accepted.begin() + decided);
  }

  bool read(int taken, uint8_t byte) {
    if (const int extra = static_cast<int>(has_ended_.size()) - 1 - taken; extra > 0) {
      parser_.PopLastStates(extra);
      has_ended_.resize(taken + 1);
    }
    if (!parser_.Advance(byte)) return false;
    has_ended_.push_back(has_ended_.back() || parser_.IsCompleted());
    return true;
  }

  bool may_leave(std::string_view /*bytes*/, int taken) const {
    return has_caller_ && has_ended_[taken];
  }

 private:
  Parser parser_;
  bool has_caller_;
  std::vector<bool> has_ended_{false};  // After each byte of the latest token, there or before.
};

}  // namespace

// XGrammar takes a token that contains another for one that starts with it, and would skip valid
// tokens. So its table of where each token's extensions end is made again.
xgrammar::TokenizerInfo index_tokens(const std::vector<std::string>& tokens) {
  xgrammar::TokenizerInfo index(tokens, xgrammar::VocabType::RAW, {}, std::vector<TokenId>());
  const auto& sorted = index.GetSortedDecodedVocab();
  auto& extensions_end = const_cast<std::vector<int32_t>&>(index.GetTrieSubtreeNodesRange());
  const int count = static_cast<int>(sorted.size());
  for (int place = count - 1; place >= 0; --place) {
    int end = place + 1;
    while (end < count && sorted[end].second.starts_with(sorted[place].second)) {
      end = extensions_end[end];
    }
    extensions_end[place] = end;
  }
  return index;
}

Masks compile_masks(const Rules& rules, const Vocabulary& vocabulary, Budget& budget) {
  auto compiled = std::make_shared<xgrammar::CompiledGrammar::Impl>();
  compiled->grammar = to_xgrammar(rules);
  compiled->tokenizer_info = vocabulary.index;
  size_t bytes = 0;
  TokenClasses tokens;
  for (int rule = 0; rule < std::ssize(rules); ++rule) {
    const auto& machine = compiled->grammar->per_rule_fsms[rule]->GetFsm();
    std::optional<LeafReader> leaf;
    if (rules[rule].is_leaf()) leaf.emplace(rules[rule], budget);
    const bool leaf_calls = std::ranges::any_of(rules[rule].leaf.states, has_call);
    // The parser sets up an entry for each rule.
    const int64_t parser_steps = 5000 + 4 * std::ssize(rules) + machine.NumStates() / 64;
    for (int state = 0; state < machine.NumStates(); ++state) {
      if (!machine.IsScanableState(state)) continue;
      const xgrammar::ParserState key(rule, compiled->grammar->GetRule(rule).body_expr_id, state,
                                      xgrammar::ParserState::kNoPrevInputPos);
      tokens.clear();
      if (leaf) {
        leaf->classify(state, vocabulary, tokens);
        budget.spend(500 + tokens.steps);
        if (leaf_calls && !tokens.uncertain.empty()) {
          budget.spend(parser_steps);
          NetworkReader(compiled->grammar, key).settle(vocabulary, tokens, budget);
        }
      } else {
        budget.spend(parser_steps);
        NetworkReader(compiled->grammar, key)
            .classify(rules[rule].network[state], vocabulary, tokens);
      }
      xgrammar::AdaptiveTokenMask mask(vocabulary.size(), vocabulary.index.GetSortedDecodedVocab(),
                                       tokens.accepted, tokens.uncertain);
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
