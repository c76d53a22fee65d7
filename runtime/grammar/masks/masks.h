#pragma once

#include <xgrammar/compiler.h>

#include "runtime/grammar/masks/vocabulary.h"
#include "runtime/grammar/schema/rules.h"

namespace lockstep::grammar {

struct Masks {
  xgrammar::CompiledGrammar grammar{xgrammar::NullObj{}};
  size_t bytes = 0;
};

// Hands rules with no dead ends to XGrammar, with a token mask for every state, so that matching
// has nothing left to compile.
Masks compile_masks(const Rules& rules, const Vocabulary& vocabulary, Budget& budget);

}  // namespace lockstep::grammar
