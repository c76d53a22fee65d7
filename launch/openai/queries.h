#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "launch/openai/model.h"

// The JSON replies of the routes that need no step of the model. Each takes a request's body as
// text, and throws `Error` if it is at fault.
namespace lockstep::openai {

std::string tokenize(const Model& model, std::string_view body);
std::string detokenize(const Model& model, std::string_view body);
std::string tokenizer_info(const Model& model);
/// `root` is the folder or hub name that was loaded, and `created` the Unix time at which it was.
std::string describe_model(const Model& model, const std::string& name, const std::string& root,
                           int64_t created, const std::optional<LoraInfo>& lora);

}  // namespace lockstep::openai
