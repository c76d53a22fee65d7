#include "launch/openai/reply_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ctime>
#include <nlohmann/json.hpp>

namespace lockstep::openai {
namespace {

/// JSON has no infinity; this stands for it, as it does at OpenAI. A float32 is written as the
/// double of the same value, so that it reads back exactly as either type.
double finite(float logprob) { return std::isfinite(logprob) ? logprob : -9999.0; }

bool starts_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0) != 0x80; }

size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, starts_character);
}

/// For a slice of UTF-8 text: whether it was cut between characters at both ends.
bool holds_whole_characters(std::string_view bytes) {
  int missing = 0;
  for (const char byte : bytes) {
    if (starts_character(byte) != (missing == 0)) return false;
    const int leading_ones = std::countl_one(static_cast<unsigned char>(byte));
    missing = missing > 0 ? missing - 1 : std::max(leading_ones - 1, 0);
  }
  return missing == 0;
}

struct Spelling {
  std::string bytes;
  std::string text;  ///< Part of a character is spelled as at OpenAI: "bytes:\xe2\x80".
};

Spelling spell(const Tokenizer* tokenizer, TokenId token) {
  std::string bytes = tokenizer ? tokenizer->token_bytes(token) : "";
  if (bytes.empty()) return {.text = fmt::format("token_id:{}", token)};
  if (holds_whole_characters(bytes)) return {bytes, bytes};
  std::string text = "bytes:";
  for (const char byte : bytes) text += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return {std::move(bytes), std::move(text)};
}

/// The likeliest `count` tokens, and then the chosen one, which may be among them.
std::vector<TokenLogprob> candidates(const PositionLogprobs& position, int count) {
  const auto kept = std::min<ptrdiff_t>(count, std::ssize(position.top));
  std::vector<TokenLogprob> result(position.top.begin(), position.top.begin() + kept);
  result.push_back(position.chosen);
  return result;
}

Json chat_token(const Tokenizer* tokenizer, const TokenLogprob& entry) {
  const Spelling spelling = spell(tokenizer, entry.token);
  Json result;
  result["token"] = spelling.text;
  result["logprob"] = finite(entry.logprob);
  Json& bytes = result["bytes"] = Json::array();
  for (const char byte : spelling.bytes) bytes.push_back(static_cast<unsigned char>(byte));
  return result;
}

Json chat_logprobs(const Tokenizer* tokenizer, const Output& output) {
  Json result;
  Json& content = result["content"] = Json::array();
  for (const PositionLogprobs& position : output.logprobs) {
    Json entry = chat_token(tokenizer, position.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : position.top) top.push_back(chat_token(tokenizer, other));
    content.push_back(std::move(entry));
  }
  return result;
}

/// vLLM's form: null for the first token, then an object keyed by token id for each of the rest.
Json prompt_logprobs(const Tokenizer* tokenizer, const Output& output, int count) {
  Json result = Json::array();
  result.push_back(nullptr);
  for (const PositionLogprobs& position : output.prompt_logprobs) {
    Json entries;
    for (const TokenLogprob& candidate : candidates(position, count)) {
      Json& entry = entries[std::to_string(candidate.token)];
      entry["logprob"] = finite(candidate.logprob);
      entry["rank"] = candidate.rank;
      entry["decoded_token"] = spell(tokenizer, candidate.token).text;
    }
    result.push_back(std::move(entries));
  }
  return result;
}

Json finish_reason(const Output& output, const ChatParser& parser) {
  if (output.finish_reason == FinishReason::none) return nullptr;
  if (output.finish_reason != FinishReason::stop) return "length";
  return parser.called() ? "tool_calls" : "stop";
}

Json call_json(const ToolCall& call, bool streams) {
  Json result;
  if (streams) result["index"] = call.index;
  if (!call.id.empty()) {
    result["id"] = call.id;
    result["type"] = "function";
    result["function"]["name"] = call.name;
  }
  result["function"]["arguments"] = call.arguments;
  return result;
}

Json stop_reason(const Output& output) {
  if (output.stop_string) return *output.stop_string;
  if (output.stop_token) return *output.stop_token;
  return nullptr;
}

Json usage_json(const Usage& usage) {
  Json result;
  result["prompt_tokens"] = usage.prompt_tokens;
  result["completion_tokens"] = usage.completion_tokens;
  result["total_tokens"] = usage.prompt_tokens + usage.completion_tokens;
  result["prompt_tokens_details"]["cached_tokens"] = usage.cached_tokens;
  return result;
}

}  // namespace

ReplyWriter::ReplyWriter(const Model& model, const ParsedRequest& request,
                         const std::string& request_id)
    : request_(request),
      tokenizer_(model.tokenizer),
      model_(model.info.name),
      id_((request.route == Route::chat ? "chatcmpl-" : "cmpl-") + request_id),
      created_(std::time(nullptr)) {}

std::string ReplyWriter::whole(std::span<const Delivery> choices) {
  Json reply = envelope();
  for (const Delivery& delivery : choices) add_choice(reply, admit(delivery));
  reply["usage"] = usage_json(usage_);
  return to_text(reply);
}

std::string ReplyWriter::chunk(const Delivery& delivery) {
  Json reply = envelope();
  add_choice(reply, admit(delivery));
  if (request_.include_usage) reply["usage"] = nullptr;
  return to_text(reply);
}

std::string ReplyWriter::usage_chunk() const {
  Json reply = envelope();
  reply["usage"] = usage_json(usage_);
  return to_text(reply);
}

Json ReplyWriter::envelope() const {
  const char* chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
  Json reply;
  reply["id"] = id_;
  reply["object"] = request_.route == Route::chat ? chat_object : "text_completion";
  reply["created"] = created_;
  reply["model"] = model_;
  reply["choices"] = Json::array();
  return reply;
}

ReplyWriter::Piece ReplyWriter::admit(const Delivery& delivery) {
  const Prompt& prompt = request_.prompts[delivery.prompt];
  const Output& output = delivery.output;
  const int index = static_cast<int>(delivery.prompt) * request_.sampling.n + output.choice;
  const auto [entry, opens] = choices_.try_emplace(index);
  Choice& choice = entry->second;
  if (opens) {
    choice.parser = request_.parser;
    catch_up(choice, prompt, output);
  }
  usage_.completion_tokens += static_cast<int>(output.tokens.size());
  const bool first =
      opens && output.choice == (prompt.resume.empty() ? 0 : prompt.resume.front().choice);
  if (first) {
    usage_.prompt_tokens += static_cast<int>(prompt.tokens.size());
    usage_.cached_tokens += output.cached_tokens;
  }
  return {prompt, output, index, opens, first, choice};
}

void ReplyWriter::catch_up(Choice& choice, const Prompt& prompt, const Output& output) const {
  const auto resumed = std::ranges::find(prompt.resume, output.choice, &ResumedChoice::choice);
  if (resumed == prompt.resume.end()) return;
  // With no new token, the client had the end too, and so whatever the parser would hold back.
  choice.parser.push(output.resumed_text,
                     output.tokens.empty() ? output.finish_reason : FinishReason::none);
  if (request_.route == Route::chat || !request_.sampling.logprobs) return;
  for (const TokenId token : resumed->tokens) {
    choice.text_offset += count_characters(spell(tokenizer_.get(), token).bytes);
  }
}

void ReplyWriter::add_choice(Json& reply, const Piece& piece) const {
  const bool has_logprobs = request_.sampling.logprobs.has_value();
  Json choice;
  choice["index"] = piece.index;
  if (request_.route == Route::chat) {
    choice[request_.stream ? "delta" : "message"] = message(piece);
    choice["logprobs"] = has_logprobs ? chat_logprobs(tokenizer_.get(), piece.output) : Json();
    if (piece.first) add_prompt_details(reply, piece);
  } else {
    choice["text"] = echo_of(piece) + piece.output.text;
    choice["logprobs"] = has_logprobs ? completion_logprobs(piece) : Json();
    if (piece.opens) add_prompt_details(choice, piece);
  }
  choice["finish_reason"] = finish_reason(piece.output, piece.choice.parser);
  choice["stop_reason"] = stop_reason(piece.output);
  if (request_.return_token_ids) choice["token_ids"] = piece.output.tokens;
  reply["choices"].push_back(std::move(choice));
}

void ReplyWriter::add_prompt_details(Json& to, const Piece& piece) const {
  if (request_.return_token_ids) to["prompt_token_ids"] = piece.prompt.tokens;
  if (const auto count = request_.prompt_logprobs) {
    to["prompt_logprobs"] = prompt_logprobs(tokenizer_.get(), piece.output, *count);
  }
}

std::string ReplyWriter::echo_of(const Piece& piece) const {
  if (!request_.echo || !piece.opens || !tokenizer_) return {};
  if (piece.prompt.echo_text) return *piece.prompt.echo_text;
  return tokenizer_->decode(piece.prompt.tokens, /*skip_special_tokens=*/false);
}

Json ReplyWriter::message(const Piece& piece) const {
  const ChatDelta delta = piece.choice.parser.push(piece.output.text, piece.output.finish_reason);
  const std::string content = echo_of(piece) + delta.content;
  Json result;
  if (piece.opens) result["role"] = "assistant";
  result["content"] = content.empty() && !delta.tool_calls.empty() ? Json() : Json(content);
  if (!delta.reasoning.empty() && request_.include_reasoning) {
    // vLLM renamed the field, and clients read either.
    result["reasoning"] = delta.reasoning;
    result["reasoning_content"] = delta.reasoning;
  }
  for (const ToolCall& call : delta.tool_calls) {
    result["tool_calls"].push_back(call_json(call, request_.stream));
  }
  return result;
}

Json ReplyWriter::completion_logprobs(const Piece& piece) const {
  Json tokens = Json::array();
  Json offsets = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  const auto add_token = [&](TokenId token) {
    const Spelling spelling = spell(tokenizer_.get(), token);
    tokens.push_back(spelling.text);
    offsets.push_back(piece.choice.text_offset);
    piece.choice.text_offset += count_characters(spelling.bytes);
  };
  const auto add_position = [&](const PositionLogprobs& position) {
    add_token(position.chosen.token);
    logprobs.push_back(finite(position.chosen.logprob));
    // Where two tokens are spelled alike, the likelier one keeps the key.
    Json top;
    for (const TokenLogprob& candidate : candidates(position, *request_.sampling.logprobs)) {
      top.emplace(spell(tokenizer_.get(), candidate.token).text, finite(candidate.logprob));
    }
    tops.push_back(std::move(top));
  };

  if (request_.echo && piece.opens) {
    add_token(piece.prompt.tokens.front());
    logprobs.push_back(nullptr);
    tops.push_back(nullptr);
    std::ranges::for_each(piece.output.prompt_logprobs, add_position);
  }
  std::ranges::for_each(piece.output.logprobs, add_position);

  Json result;
  result["tokens"] = std::move(tokens);
  result["token_logprobs"] = std::move(logprobs);
  result["top_logprobs"] = std::move(tops);
  result["text_offset"] = std::move(offsets);
  return result;
}

}  // namespace lockstep::openai
