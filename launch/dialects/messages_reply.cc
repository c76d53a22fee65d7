#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "launch/dialects/block_writer.h"
#include "launch/dialects/messages.h"
#include "launch/openai/json_writer.h"

namespace lockstep::dialects {
namespace {

using Kind = Block::Kind;

const char* error_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

/// A reply may become a line of a batch file. Valid JSON breaks lines only between its tokens.
std::string on_one_line(std::string json) {
  std::ranges::replace_if(json, [](char c) { return c == '\n' || c == '\r'; }, ' ');
  return json;
}

class MessagesWriter final : public BlockWriter {
 public:
  MessagesWriter(std::string model, const openai::ParsedRequest& request, std::string id,
                 bool fills_context)
      : BlockWriter(request),
        model_(std::move(model)),
        id_(std::move(id)),
        fills_context_(fills_context) {}

 private:
  std::string conclude() override {
    openai::JsonWriter out;
    out.object([&] {
      out.members(head());
      out.key("content").array([&] {
        for (const Block& block : blocks()) out.object([&] { write_block(out, block); });
      });
      out.members(stop());
      out.key("usage").value(usage_json());
    });
    return out.take();
  }

  void write_block(openai::JsonWriter& out, const Block& block) const {
    if (block.kind == Kind::text) return out.members({{"type", "text"}, {"text", block.text}});
    // Clients send back only the reasoning that is signed. Nothing checks the signature.
    if (block.kind == Kind::reasoning) {
      return out.members({{"type", "thinking"}, {"thinking", block.text}, {"signature", id_}});
    }
    out.members({{"type", "tool_use"}, {"id", block.call_id}, {"name", block.name}});
    out.key("input").verbatim(block.cut || block.text.empty() ? "{}" : on_one_line(block.text));
  }

  void on_start() override {
    Json message = head();
    message["content"] = Json::array();
    message["stop_reason"] = nullptr;
    message["stop_sequence"] = nullptr;
    message["usage"] = usage_json();
    send_event({{"type", "message_start"}, {"message", std::move(message)}});
  }

  void on_open(size_t index) override {
    openai::JsonWriter out;
    out.object([&] {
      out.members({{"type", "content_block_start"}, {"index", index}});
      out.key("content_block").object([&] { write_block(out, blocks()[index]); });
    });
    send("content_block_start", out.take());
  }

  void on_growth(size_t index, const std::string& piece) override {
    const Kind kind = blocks()[index].kind;
    if (kind == Kind::text) return send_delta(index, "text_delta", "text", piece);
    if (kind == Kind::reasoning) return send_delta(index, "thinking_delta", "thinking", piece);
    send_delta(index, "input_json_delta", "partial_json", piece);
  }

  void on_close(size_t index) override {
    if (blocks()[index].kind == Kind::reasoning)
      send_delta(index, "signature_delta", "signature", id_);
    send_event({{"type", "content_block_stop"}, {"index", index}});
  }

  void on_end() override {
    send_event({{"type", "message_delta"}, {"delta", stop()}, {"usage", usage_json()}});
    send_event({{"type", "message_stop"}});
  }

  void on_failure(const std::exception& error) override {
    send("error", messages_error(error).body);
  }

  void send_event(const Json& event) { send(event["type"].get<std::string>(), to_text(event)); }

  void send_delta(size_t index, const char* type, const char* key, const std::string& piece) {
    send_event({{"type", "content_block_delta"},
                {"index", index},
                {"delta", {{"type", type}, {key, piece}}}});
  }

  Json head() const {
    return {{"id", id_}, {"type", "message"}, {"role", "assistant"}, {"model", model_}};
  }

  Json stop() const {
    const auto because = [](const char* reason, Json sequence = nullptr) -> Json {
      return {{"stop_reason", reason}, {"stop_sequence", std::move(sequence)}};
    };
    const bool stopped = ending().finish_reason == FinishReason::stop;
    if (stopped && called()) return because("tool_use");
    if (ending().stop_string) return because("stop_sequence", *ending().stop_string);
    if (stopped) return because("end_turn");
    return because(fills_context_ ? "model_context_window_exceeded" : "max_tokens");
  }

  /// Here the input's three counts add up to the prompt.
  Json usage_json() const {
    return {{"input_tokens", usage().prompt_tokens - usage().cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage().cached_tokens},
            {"output_tokens", usage().completion_tokens},
            {"output_tokens_details", {{"thinking_tokens", usage().reasoning_tokens}}}};
  }

  std::string model_;
  std::string id_;
  bool fills_context_;
};

}  // namespace

openai::Reply messages_error(const std::exception& error) {
  openai::Reply reply = openai::error_reply(error);
  const Json message = parse_json(reply.body, "an error reply")["error"]["message"];
  reply.body = to_text(
      {{"type", "error"}, {"error", {{"type", error_type(reply.status)}, {"message", message}}}});
  return reply;
}

std::unique_ptr<openai::Writer> messages_writer(const openai::ParsedRequest& request,
                                                const std::string& request_id, bool fills_context) {
  return std::make_unique<MessagesWriter>(request.model, request, "msg_" + request_id,
                                          fills_context);
}

}  // namespace lockstep::dialects
