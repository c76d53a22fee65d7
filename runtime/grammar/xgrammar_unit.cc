// The parts of XGrammar that we use: its parser, mask compiler and matcher. As one unit they
// compile much faster, and the parser can inline the automata's accessors.

#include "runtime/grammar/xgrammar_unit.h"

#include <compiled_grammar.cc>
#include <earley_parser.cc>
#include <fsm.cc>
#include <grammar_builder.cc>
#include <grammar_compiler.cc>
#include <grammar_matcher.cc>
#include <tokenizer_info.cc>

namespace xgrammar {

AdaptiveTokenMask mask_of(const CompiledGrammar::Impl& compiled, const ParserState& state) {
  std::optional<RuleLevelCache> no_cache;
  return GrammarMatcherForTokenMaskCache(compiled.grammar, state,
                                         compiled.tag_dispatch_rule_id_to_second_slicing_bitset,
                                         compiled.tokenizer_info, no_cache)
      .GetAdaptiveTokenMask(state.rule_id == compiled.grammar->GetRootRuleId());
}

// It throws in place of printing.
void LogFatalImpl(const std::string&, int, const std::string& message) {
  throw std::runtime_error("XGrammar: " + message);
}
void LogMessageImpl(const std::string&, int, int, const std::string&) {}
std::string PrintTokenByIds(const std::vector<int32_t>&, const TokenizerInfo&, int) { return {}; }

// Its cache of rules is never on, and the real functions would bring in the whole optimiser.
std::optional<uint64_t> GrammarFSMHasher::HashSequence(const Grammar&, int32_t) { return {}; }
std::optional<AdaptiveTokenMask> RuleLevelCache::GetCache(const uint64_t&, int32_t, const int32_t&,
                                                          int32_t) {
  return {};
}
bool RuleLevelCache::AddCache(const uint64_t&, int32_t, const int32_t&, int32_t,
                              const AdaptiveTokenMask&) {
  return false;
}
bool RuleLevelCache::AddCache(const uint64_t&, int32_t, const int32_t&, int32_t,
                              AdaptiveTokenMask&&) {
  return false;
}

}  // namespace xgrammar
