#pragma once

#include <compiled_grammar_impl.h>

namespace xgrammar {

// What XGrammar's compiler works out for one state: which tokens fit, and which depend on the
// rule's caller. Its public interface does every state in one call that cannot be interrupted.
AdaptiveTokenMask mask_of(const CompiledGrammar::Impl& compiled, const ParserState& state);

}  // namespace xgrammar
