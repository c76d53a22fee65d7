#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "runtime/grammar/grammar.h"
#include "runtime/grammar/masks/masks.h"

namespace lockstep::grammar {

// If `after` is not empty, the masks apply only once that text has come. `shown` are special tokens
// that stand for their text as any other token does.
std::shared_ptr<const Grammar> make_grammar(Masks masks, std::string_view after,
                                            std::vector<TokenId> shown,
                                            std::shared_ptr<const Vocabulary> vocabulary);

}  // namespace lockstep::grammar
