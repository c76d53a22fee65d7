#include "launch/openai/model.h"

#include "core/fail.h"

namespace lockstep::openai {

const Tokenizer& Model::tokenizer_for(const std::string& field) const {
  if (!tokenizer) {
    reject_field(field,
                 "{} needs a tokenizer, but --skip-tokenizer-init is set; send token ids to "
                 "/v1/completions",
                 field.empty() ? "this route" : field);
  }
  return *tokenizer;
}

}  // namespace lockstep::openai
