#include "launch/openai/reply_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/utf8_bytes.h"
#include "launch/openai/logprob.h"

namespace lockstep::openai {
namespace {

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

/// For a slice of UTF-8 text: whether it was cut between characters at both ends.
bool holds_whole_characters(std::string_view bytes) {
  int missing = 0;
  for (const char byte : bytes) {
    if (utf8::is_continuation(byte) != (missing > 0)) return false;
    const int leading_ones = std::countl_one(static_cast<unsigned char>(byte));
    missing = missing > 0 ? missing - 1 : std::max(leading_ones - 1, 0);
  }
  return missing == 0;
}

struct Spelling {
  std::string bytes;
  std::string text;  ///< Part of a character is spelled as at OpenAI: "bytes:\xe2\x80".
};

struct Speller {
  const Tokenizer* tokenizer;
  bool as_ids = false;
};

Spelling spell(Speller speller, TokenId token) {
  std::string bytes = speller.tokenizer ? speller.tokenizer->token_bytes(token) : "";
  if (bytes.empty() || speller.as_ids) return {std::move(bytes), fmt::format("token_id:{}", token)};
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

Json chat_token(Speller speller, const TokenLogprob& entry) {
  const Spelling spelling = spell(speller, entry.token);
  Json result;
  result["token"] = spelling.text;
  result["logprob"] = finite(entry.logprob);
  Json& bytes = result["bytes"] = Json::array();
  for (const char byte : spelling.bytes) bytes.push_back(static_cast<unsigned char>(byte));
  return result;
}

void write_chat_logprobs(JsonWriter& out, Speller speller, const Output& output) {
  for (const PositionLogprobs& position : output.logprobs) {
    Json entry = chat_token(speller, position.chosen);
    Json& top = entry["top_logprobs"] = Json::array();
    for (const TokenLogprob& other : position.top) top.push_back(chat_token(speller, other));
    out.value(entry);
  }
}

/// vLLM's form: null for the first token, then an object keyed by token id for each of the rest.
void write_prompt_logprobs(JsonWriter& out, const Tokenizer* tokenizer, const Output& output,
                           int count) {
  out.value(nullptr);
  for (const PositionLogprobs& position : output.prompt_logprobs) {
    Json entries;
    for (const TokenLogprob& candidate : candidates(position, count)) {
      Json& entry = entries[std::to_string(candidate.token)];
      entry["logprob"] = finite(candidate.logprob);
      entry["rank"] = candidate.rank;
      entry["decoded_token"] = spell({tokenizer}, candidate.token).text;
    }
    out.value(entries);
  }
}

/// Where two tokens are spelled alike, the likelier one keeps the key.
Json top_logprobs(Speller speller, const PositionLogprobs& position, int count) {
  Json top;
  for (const TokenLogprob& candidate : candidates(position, count)) {
    top.emplace(spell(speller, candidate.token).text, finite(candidate.logprob));
  }
  return top;
}

Json finish_reason(const Output& output, const ChatParser& parser) {
  if (output.finish_reason == FinishReason::none) return nullptr;
  if (output.finish_reason == FinishReason::cancelled) return "abort";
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
      model_(request.model),
      encoder_decoder_(model.info.encoder_decoder),
      routes_{model.info.routed_layers, model.info.experts_per_token, model.info.num_experts},
      id_((request.route == Route::chat ? "chatcmpl-" : "cmpl-") + request_id),
      created_(stamp_time(request.stamps)) {}

std::string ReplyWriter::whole(std::span<const Delivery> choices, size_t expected_bytes) {
  return write(choices, expected_bytes, true);
}

std::string ReplyWriter::events(const Delivery& delivery) {
  return event(write({&delivery, 1}, 0, request_.continuous_usage));
}

std::string ReplyWriter::last_events() {
  return (request_.include_usage ? event(write({}, 0, true)) : "") + event("[DONE]");
}

std::string ReplyWriter::failure_events(const std::exception& error) {
  return event(error_reply(error).body) + event("[DONE]");
}

std::string ReplyWriter::write(std::span<const Delivery> deliveries, size_t expected_bytes,
                               bool with_usage) {
  const bool chat = request_.route == Route::chat;
  const char* chat_object = request_.stream ? "chat.completion.chunk" : "chat.completion";
  JsonWriter out(expected_bytes);
  out.object([&] {
    out.key("id").value(id_);
    out.key("object").value(chat ? chat_object : "text_completion");
    out.key("created").value(created_);
    out.key("model").value(model_);
    std::optional<Piece> first;
    out.key("choices").array([&] {
      for (const Delivery& delivery : deliveries) {
        const Piece piece = admit(delivery);
        out.object([&] { write_choice(out, piece); });
        if (piece.first) first.emplace(piece);
      }
    });
    if (chat && first) write_prompt_details(out, *first);
    if (with_usage || request_.include_usage) {
      out.key("usage").value(with_usage ? usage_json(usage_) : Json());
    }
  });
  return out.take();
}

ReplyWriter::Piece ReplyWriter::admit(const Delivery& delivery) {
  const Prompt& prompt = request_.prompts[delivery.prompt];
  const Output& output = delivery.output;
  const int index = static_cast<int>(delivery.prompt) * request_.sampling.n + output.choice;
  const auto [entry, opens] = choices_.try_emplace(index);
  Choice& choice = entry->second;
  if (opens) {
    choice.parser = request_.parser;
    if (request_.route == Route::completions && request_.sampling.logprobs) {
      choice.offsets.emplace(
          tokenizer_.get(), request_.sampling.skip_special_tokens,
          std::span(prompt.tokens).first(encoder_decoder_ ? 0 : prompt.tokens.size()));
    }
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
  std::vector<size_t> sent;
  if (choice.offsets) choice.offsets->add(resumed->tokens, output.resumed_text, false, sent);
}

void ReplyWriter::write_choice(JsonWriter& out, const Piece& piece) const {
  const bool chat = request_.route == Route::chat;
  const std::string echo = chat ? "" : echo_of(piece);
  out.key("index").value(piece.index);
  if (chat) {
    out.key(request_.stream ? "delta" : "message").value(message(piece));
  } else {
    out.key("text").value(echo + piece.output.text);
  }
  out.key("logprobs");
  if (!request_.sampling.logprobs) {
    out.value(nullptr);
  } else if (chat) {
    out.object([&] {
      out.key("content").array([&] {
        write_chat_logprobs(out, {tokenizer_.get(), request_.tokens_as_ids}, piece.output);
      });
    });
  } else {
    out.object([&] { write_completion_logprobs(out, piece, echo); });
  }
  if (!chat && piece.opens) write_prompt_details(out, piece);
  out.key("finish_reason").value(finish_reason(piece.output, piece.choice.parser));
  out.key("stop_reason").value(stop_reason(piece.output));
  if (request_.return_token_ids) out.key("token_ids").value(piece.output.tokens);
  if (routes_.layers > 0 && piece.output.finish_reason != FinishReason::none) {
    out.key("routed_experts").value(encode_routed_experts(piece.output.routed_experts, routes_));
  }
}

void ReplyWriter::write_prompt_details(JsonWriter& out, const Piece& piece) const {
  if (request_.return_token_ids) out.key("prompt_token_ids").value(piece.prompt.tokens);
  if (const auto count = request_.prompt_logprobs) {
    out.key("prompt_logprobs").array([&] {
      write_prompt_logprobs(out, tokenizer_.get(), piece.output, *count);
    });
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

void ReplyWriter::write_completion_logprobs(JsonWriter& out, const Piece& piece,
                                            std::string_view echo) const {
  const Output& output = piece.output;
  const bool echoes = request_.echo && piece.opens;
  // A prompt's first token has no log-probability.
  const auto write_list = [&](const char* name, const Json& of_first, const auto& of_position) {
    out.key(name).array([&] {
      if (echoes) {
        out.value(of_first);
        for (const PositionLogprobs& each : output.prompt_logprobs) out.value(of_position(each));
      }
      for (const PositionLogprobs& each : output.logprobs) out.value(of_position(each));
    });
  };
  const Speller speller{tokenizer_.get(), request_.tokens_as_ids};
  const auto text_of = [&](TokenId token) { return spell(speller, token).text; };
  write_list("tokens", text_of(piece.prompt.tokens.front()),
             [&](const PositionLogprobs& each) { return text_of(each.chosen.token); });
  write_list("token_logprobs", nullptr,
             [](const PositionLogprobs& each) { return finite(each.chosen.logprob); });
  write_list("top_logprobs", nullptr, [&](const PositionLogprobs& each) {
    return top_logprobs(speller, each, *request_.sampling.logprobs);
  });

  std::vector<size_t> offsets;
  if (echoes) piece.choice.offsets->add_echo(piece.prompt.tokens, echo, offsets);
  piece.choice.offsets->add(output.tokens, output.text, output.finish_reason != FinishReason::none,
                            offsets);
  out.key("text_offset").value(offsets);
}

}  // namespace lockstep::openai
