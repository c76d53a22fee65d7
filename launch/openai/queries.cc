#include "launch/openai/queries.h"

#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "launch/openai/request.h"

namespace lockstep::openai {

std::string tokenize(const Model& model, std::string_view body) {
  const Json json = parse_request_body(body);
  const Fields fields(json);
  check_model(model, fields);
  std::vector<TokenId> tokens;
  if (fields.find("messages")) {
    check_unsupported(fields, Route::chat);
    tokens = read_conversation(model, fields, {}).request.prompt;
  } else {
    const std::optional<std::string> prompt = fields.get<std::string>("prompt");
    if (!prompt) reject_field("prompt", "either prompt or messages is required");
    tokens = model.tokenizer_for("prompt").encode(*prompt, fields.flag("add_special_tokens", true));
  }
  Json reply;
  reply["tokens"] = tokens;
  reply["count"] = tokens.size();
  reply["max_model_len"] = model.info.max_model_len;
  return to_text(reply);
}

std::string detokenize(const Model& model, std::string_view body) {
  const Json json = parse_request_body(body);
  const Fields fields(json);
  check_model(model, fields);
  const std::vector<TokenId> tokens = fields["tokens"].as_token_ids();
  const int vocab_size = model.info.vocab_size;
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) {
      reject_field("tokens", "tokens holds {}, but ids run from 0 to {}", token, vocab_size - 1);
    }
  }
  Json reply;
  reply["prompt"] = model.tokenizer_for("tokens").decode(tokens, /*skip_special_tokens=*/false);
  return to_text(reply);
}

std::string tokenizer_info(const Model& model) { return model.tokenizer_for("").info_json(); }

std::string describe_model(const Model& model, const std::string& name, const std::string& root,
                           int64_t created, const std::optional<LoraInfo>& lora) {
  Json entry;
  entry["id"] = name;
  entry["object"] = "model";
  entry["created"] = created;
  entry["owned_by"] = "lockstep";
  entry["root"] = lora ? lora->path : root;
  if (lora) entry["parent"] = model.info.name;
  entry["max_model_len"] = model.info.max_model_len;
  return to_text(entry);
}

}  // namespace lockstep::openai
