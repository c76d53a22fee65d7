#pragma once

#include <memory>
#include <string_view>

#include "runtime/calls/call_syntax.h"
#include "runtime/grammar/grammar.h"
#include "runtime/grammar/masks/masks.h"

namespace lockstep::grammar {

// If `after` is not empty, the masks apply only once that text has come.
std::shared_ptr<const Grammar> make_grammar(Masks masks, std::string_view after,
                                            std::shared_ptr<const Vocabulary> vocabulary);

// The masks apply to each call that the text opens, up to its closing tag.
std::shared_ptr<const Grammar> make_grammar(Masks masks, const chat::CallSyntax& syntax,
                                            bool starts_thinking,
                                            std::shared_ptr<const Vocabulary> vocabulary);

}  // namespace lockstep::grammar
