#include "core/fail.h"
#include "runtime/grammar/grammar.h"

namespace lockstep {

struct GrammarCompiler::State {};
GrammarCompiler::GrammarCompiler(std::shared_ptr<const Tokenizer>, int) {}
GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const StructuredOutputs&) {
  reject_field("structured_outputs", "this build cannot constrain output");
}

}  // namespace lockstep
