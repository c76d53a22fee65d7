#include <lockstep/engine.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "core/fail.h"
#include "launch/dialects/conversation.h"
#include "launch/dialects/messages.h"
#include "launch/dialects/translation.h"

namespace lockstep::dialects {
namespace {

constexpr std::string_view kContentForms = "a string or a list of blocks";
/// Claude Code starts its system prompt with such a block. It differs in every request, and would
/// leave no prefix to reuse.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

const Json& unsupported_fields() {
  static const Json table =
      parse_json(R"({"mcp_servers": [[]], "container": []})", "a table of fields");
  return table;
}

enum class Place { system, message, result };

std::string text_of(const Fields& content, Place place);

std::string text_of_block(const Fields& block, Place place) {
  const std::string type = block["type"].as_text();
  if (type == "text") {
    const std::string& text = block["text"].as_text();
    return place == Place::system && text.starts_with(kBillingHeader) ? "" : text;
  }
  if (type == "tool_reference") return block["tool_name"].as_text();
  const std::string source = type == "document" ? block["source"].text("type") : "";
  if (type == "search_result" || source == "text" || source == "content") {
    std::string text = block.text("title");
    join(text, type == "search_result" ? block.text("source") : block.text("context"));
    const Fields holder = type == "search_result" ? block : block["source"];
    join(text, text_of(holder.required(source == "text" ? "data" : "content"), place));
    return text;
  }
  if (place == Place::result && (type == "image" || type == "document")) {
    return std::string(kUnseenResult);
  }
  block["type"].unsupported("text, or a document of plain text");
}

std::string text_of(const Fields& content, Place place) {
  if (content.is_text()) return content.as_text();
  std::string text;
  for (const Fields& block : content.items(kContentForms)) join(text, text_of_block(block, place));
  return text;
}

/// Results come first, since they must follow their calls.
void add_user(const Fields& content, Conversation& conversation) {
  if (content.is_text()) return conversation.add_user(content.as_text());
  std::string text;
  bool has_results = false;
  for (const Fields& block : content.items(kContentForms)) {
    if (block["type"].json() != "tool_result") {
      join(text, text_of_block(block, Place::message));
      continue;
    }
    has_results = true;
    conversation.add_result(block["tool_use_id"].as_text(),
                            (block.flag("is_error", false) ? "Error: " : "") +
                                text_of(block["content"], Place::result));
  }
  if (!text.empty() || !has_results) conversation.add_user(text);
}

void add_assistant(const Fields& content, Conversation& conversation) {
  conversation.add_answer(content.is_text() ? content.as_text() : "");
  if (content.is_text()) return;
  for (const Fields& block : content.items(kContentForms)) {
    const std::string type = block["type"].as_text();
    if (type == "text") {
      conversation.add_answer(block["text"].as_text());
    } else if (type == "thinking") {
      conversation.add_reasoning(block["thinking"].as_text());
    } else if (type == "tool_use") {
      conversation.add_call(block["id"].as_text(), block["name"].as_text(),
                            block["input"].as_object().json());
    } else if (type != "redacted_thinking") {
      block["type"].unsupported("text, thinking or tool_use");
    }
  }
}

Json read_messages(const Fields& body) {
  Conversation conversation;
  conversation.add_system(text_of(body["system"], Place::system));
  const Fields messages = body["messages"];
  if (!messages.is_list() || messages.json().empty()) {
    messages.must_be("a list of at least one message");
  }
  for (const Fields& message : messages.items()) {
    const Fields role = message.as_object()["role"];
    const Fields content = message.required("content");
    if (role.json() == "user") {
      add_user(content, conversation);
    } else if (role.json() == "assistant") {
      add_assistant(content, conversation);
    } else if (role.json() == "system") {
      conversation.add_system(text_of(content, Place::system));
    } else {
      role.must_be(R"("user", "assistant" or "system")");
    }
  }
  return conversation.take();
}

/// In the words by which Anthropic's clients know to shorten their history.
void check_length(const openai::Model& model, size_t tokens) {
  if (model.room_to_answer(tokens) > 0) return;
  const auto lengths = std::views::iota(1, model.info.max_model_len + 2);
  const auto fits = [&](int length) { return model.room_to_answer(length) > 0; };
  throw ContextLengthError(fmt::format("prompt is too long: {} tokens > {} maximum", tokens,
                                       *std::ranges::partition_point(lengths, fits) - 1),
                           "messages");
}

class MessagesReader final : public Translation {
 public:
  explicit MessagesReader(const Fields& body)
      : Translation(body, unsupported_fields(), "messages") {
    read_conversation();
    read_tools();
    read_tool_choice();
    read_thinking();
    read_output_config();
    if (body.has("stop_sequences")) restate("stop", body.texts("stop_sequences"), "stop_sequences");
    if (body.has("max_tokens")) max_tokens_ = body["max_tokens"].as_count();
    // A chat refuses 0, which here fills the prefix cache.
    if (max_tokens_ == 0) chat()["max_tokens"] = 1;
  }

  size_t count(const openai::Model& model) const {
    return parse_chat(model, std::nullopt).prompts.front().tokens.size();
  }

  openai::ParsedRequest parse(const openai::Model& model) override {
    body().required("max_tokens");
    openai::ParsedRequest request = parse_chat(model, max_tokens_);
    check_length(model, request.prompts.front().tokens.size());
    return request;
  }

  std::unique_ptr<openai::Writer> writer(const openai::Model& /*model*/,
                                         const openai::ParsedRequest& request,
                                         const std::string& request_id) override {
    return messages_writer(request, request_id, request.sampling.max_tokens < max_tokens_);
  }

 private:
  /// The answer goes on from a last message that is the assistant's.
  void read_conversation() {
    Json messages = read_messages(body());
    const bool prefills = !messages.empty() && messages.back()["role"] == "assistant" &&
                          !messages.back().contains("tool_calls");
    if (prefills && messages.back()["content"].get_ref<const std::string&>().empty()) {
      messages.erase(messages.size() - 1);
    } else if (prefills) {
      chat()["continue_final_message"] = true;
    }
    chat()["messages"] = std::move(messages);
  }

  void read_tools() {
    for (const Fields& tool : body()["tools"].items("a list of tools")) {
      if (tool.as_object().text("type", "custom") != "custom") {
        tool["type"].unsupported("tools of your own, each with an input_schema");
      }
      tool.required("input_schema");
      add_tool(function_of(tool, "input_schema"), tool, "input_schema");
    }
  }

  void read_tool_choice() {
    const Fields choice = body().section("tool_choice");
    if (!choice) return;
    const std::string type = choice.text("type");
    if (type == "auto" || type == "none") {
      chat()["tool_choice"] = type;
    } else if (type == "any") {
      chat()["tool_choice"] = "required";
    } else if (type == "tool") {
      chat()["tool_choice"] = choice_of(choice["name"].as_text());
    } else {
      choice["type"].must_be(R"("auto", "any", "tool" or "none")");
    }
    if (choice.flag("disable_parallel_tool_use", false)) chat()["parallel_tool_calls"] = false;
  }

  void read_thinking() {
    const Fields thinking = body().section("thinking");
    if (!thinking) return;
    const std::string type = thinking.text("type");
    // By the second name, clients turn it off for the models of Anthropic's that refuse the first.
    const bool off = type == "disabled" || type == "between_tools";
    if (type == "enabled") {
      const Fields budget = thinking["budget_tokens"];
      restate("thinking_token_budget", budget.as_count(), budget.name());
    } else if (off) {
      chat()["include_reasoning"] = false;  // Some models reason all the same.
    } else if (type != "adaptive") {
      thinking["type"].must_be(R"("enabled", "adaptive", "between_tools" or "disabled")");
    }
    set_thinking(!off);
  }

  void read_output_config() {
    const Fields config = body().section("output_config");
    if (const Fields effort = config["effort"]) {
      restate("reasoning_effort", effort.as_text(), effort.name());
    }
    // The second is the name under which it came out.
    const Fields format = config.has("format") ? config["format"] : body()["output_format"];
    if (!format) return;
    if (format["type"].json() != "json_schema") format["type"].must_be(R"("json_schema")");
    set_schema(format);
  }

  std::optional<int> max_tokens_;
};

}  // namespace

openai::Dialect messages_dialect() {
  return {.reader = [](const Fields& body) { return std::make_unique<MessagesReader>(body); },
          .error_reply = messages_error};
}

std::string count_tokens(const openai::Model& model, std::string_view body) {
  const Json json = parse_request_body(body);
  return to_text({{"input_tokens", MessagesReader(Fields(json)).count(model)}});
}

}  // namespace lockstep::dialects
