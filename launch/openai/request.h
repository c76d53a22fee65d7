#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"
#include "launch/openai/prompt.h"
#include "launch/openai/stamps.h"

namespace lockstep::openai {

enum class Route { completions, chat };

/// What a body asks for. Types are checked here, and the engine checks the ranges.
struct ParsedRequest {
  Route route = Route::completions;
  std::vector<Prompt> prompts;
  SamplingParams sampling;
  int priority = 0;
  std::string cache_salt;

  ChatParser parser;  ///< A chat copies it for each choice.

  bool stream = false;
  bool include_usage = false;
  bool continuous_usage = false;  ///< Every chunk has the usage so far.
  bool include_reasoning = true;
  bool echo = false;
  bool return_token_ids = false;
  bool tokens_as_ids = false;  ///< Log-probabilities spell each token as "token_id:42".
  /// The field of this name. `sampling` may ask for more, on behalf of `echo`.
  std::optional<int> prompt_logprobs;
  Stamps* stamps = nullptr;  ///< For a reply that may move to another server.
  std::string model;         ///< What the reply calls the model.
  LoraRequest lora;
  std::string fingerprint;  ///< As in `Request`.

  bool constrained() const;
};

ParsedRequest parse_request(const Model& model, Route route, const Fields& body);

/// Gives the adapter that the body names, or nothing for the model itself. Throws a 404 for any
/// other name.
std::optional<LoraInfo> check_model(const Model& model, const Fields& body);

/// Throws if a field that would change the answer is set, and is not one that we support.
void check_unsupported(const Fields& body, Route route);

/// Throws if the body has one of the table's fields, with none of the values that are listed for
/// it. `where` follows "is not supported" in the message.
void refuse_fields(const Fields& body, const Json& table, std::string_view where);

/// Throws the engine's refusal, with the name of the field that the client sent.
[[noreturn]] void throw_as_sent(const Error& error, Route route, const Fields& body);

}  // namespace lockstep::openai
