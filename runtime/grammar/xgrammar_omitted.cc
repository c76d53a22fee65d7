// The files in xgrammar_unit.cc also hold entry points to XGrammar's converters and optimiser,
// which we neither call nor build. These definitions satisfy the linker.

#include <compiled_grammar_impl.h>
#include <grammar_functor.h>
#include <support/recursion_guard.h>

#include <stdexcept>

namespace xgrammar {
namespace {

[[noreturn]] void omitted() { throw std::logic_error("this part of XGrammar is not built"); }

using Text = const std::string&;

}  // namespace

Grammar Grammar::BuiltinJSONGrammar() { omitted(); }
Grammar Grammar::FromEBNF(Text, Text) { omitted(); }
Grammar Grammar::FromRegex(Text, bool) { omitted(); }
Grammar Grammar::FromJSONSchema(Text, bool, std::optional<int>,
                                std::optional<std::pair<std::string, std::string>>, bool,
                                std::optional<int>, bool, bool) {
  omitted();
}
Grammar Grammar::FromLark(Text, const std::optional<TokenizerInfo>&,
                          const std::vector<NamedGrammar>&) {
  omitted();
}
std::variant<Grammar, StructuralTagError> Grammar::FromStructuralTag(
    Text, const std::optional<TokenizerInfo>&) {
  omitted();
}
std::string Grammar::ToString() const { omitted(); }
std::optional<std::string> Grammar::Impl::Validate() const { omitted(); }
size_t MemorySize(const Grammar::Impl&) { omitted(); }

Grammar GrammarOptimizer::Apply(const Grammar&) { omitted(); }
void GrammarFSMHasher::Apply(Grammar*) { omitted(); }

RuleLevelCache::RuleLevelCache(size_t) { omitted(); }
void RuleLevelCache::ClearCache() { omitted(); }
size_t RuleLevelCache::GetMaxSize() const { omitted(); }
size_t MemorySize(const RuleLevelCache&) { omitted(); }

std::atomic<int> RecursionGuard::max_recursion_depth_{0};

}  // namespace xgrammar
