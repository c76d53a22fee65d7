#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "launch/dialects/conversation.h"
#include "launch/dialects/responses.h"
#include "launch/dialects/responses_input.h"
#include "launch/dialects/translation.h"

namespace lockstep::dialects {
namespace {

const Json& unsupported_fields() {
  static const Json table = parse_json(
      R"({"background": [false], "conversation": [], "prompt": [], "context_management": [[]],
          "moderation": []})",
      "a table of fields");
  return table;
}

/// Codex offers these of its own accord. A model that never calls them still answers rightly.
bool may_go_unused(std::string_view type) {
  return type.starts_with("web_search") || type == "image_generation" || type == "tool_search";
}

/// The function that stands for a tool which takes one text.
Json function_for_custom(const Fields& tool) {
  Json input = {{"type", "string"}};
  if (const Fields format = tool["format"]; format.has("definition")) {
    input["description"] = fmt::format("Follows this {} grammar:\n{}", format.text("syntax"),
                                       format.text("definition"));
  }
  Json function = function_of(tool, "parameters");
  function["parameters"] = {{"type", "object"},
                            {"properties", {{"input", std::move(input)}}},
                            {"required", Json::array({"input"})},
                            {"additionalProperties", false}};
  return function;
}

Json named_choice(const Fields& tool) {
  if (tool["type"].json() != "function" && tool["type"].json() != "custom") {
    tool["type"].unsupported("a function or a custom tool");
  }
  return choice_of(function_name(tool.text("namespace"), tool["name"].as_text()));
}

/// Drops whole turns from the start, about half of the text. Says whether there was one to drop.
bool drop_older_half(Json& messages) {
  if (messages.empty()) return false;
  const auto first = messages.begin() + (messages.front()["role"] == "system" ? 1 : 0);
  const size_t half = to_text(messages).size() / 2;
  auto cut = first;
  size_t passed = 0;
  for (auto message = first; message != messages.end(); ++message) {
    if ((*message)["role"] == "user") {
      cut = message;
      if (passed >= half) break;
    }
    passed += to_text(*message).size();
  }
  if (cut == first) return false;
  messages.erase(first, cut);
  return true;
}

class ResponsesReader final : public Translation {
 public:
  ResponsesReader(const Fields& body, Shelf shelf)
      : Translation(body, unsupported_fields(), "input"), history_(read_history(body, shelf)) {
    if (body.flag("store", true)) setting_.shelf = shelf;
    has_store_ = shelf.store != nullptr;
    for (const Fields& tool : body["tools"].items("a list of tools")) {
      if (read_tool(tool, "")) offered_.push_back(tool.json());
    }
    for (const Fields& tool : Fields::of(history_["tools"], "additional_tools").items()) {
      read_tool(tool, "");
    }
    read_tool_choice();
    read_format();
    if (const Fields effort = body.section("reasoning")["effort"]) {
      restate("reasoning_effort", effort.as_text(), effort.name());
    }
    for (const Fields& item : body["include"].items()) {
      if (item.as_text() == "message.output_text.logprobs")
        item.unsupported("/v1/chat/completions");
    }
    if (const Fields limit = body["max_output_tokens"]) {
      max_tokens_ = limit.as_count();
      if (max_tokens_ == 0) limit.must_be("1 or more");
      restate("max_tokens", *max_tokens_, limit.name());
    }
  }

  openai::ParsedRequest parse(const openai::Model& model) override {
    const std::string truncation = body().text("truncation", "disabled");
    if (truncation != "auto" && truncation != "disabled") {
      body()["truncation"].must_be(R"("auto" or "disabled")");
    }
    const int context = model.info.max_model_len;
    const int wanted = std::clamp(context / 8, 1, max_tokens_.value_or(context));
    while (true) {
      chat()["messages"] = with_instructions();
      openai::ParsedRequest request = parse_chat(model, max_tokens_);
      if (truncation == "disabled" ||
          model.room_to_answer(request.prompts.front().tokens.size()) >= wanted ||
          !drop_older_half(history_["messages"])) {
        return request;
      }
    }
  }

  std::unique_ptr<openai::Writer> writer(const openai::Model& /*model*/,
                                         const openai::ParsedRequest& request,
                                         const std::string& request_id) override {
    // A client may choose its request's id, and must not choose where its response is stored.
    setting_.id =
        "resp_" + stamp(request.stamps, has_store_ ? openai::new_request_id() : request_id);
    const std::string echo = to_text(echo_of(request.model, request.sampling));
    setting_.echo = echo.substr(1, echo.size() - 2);
    if (setting_.shelf.store) setting_.history = to_text(history_);
    return responses_writer(request, std::move(setting_));
  }

 private:
  /// Returns whether the model is offered it.
  bool read_tool(const Fields& tool, const std::string& space) {
    const std::string type = tool.as_object()["type"].as_text();
    if (may_go_unused(type)) return false;
    if (type == "namespace" && space.empty()) {
      for (const Fields& each : tool["tools"].items()) read_tool(each, tool["name"].as_text());
      return true;
    }
    if (type != "function" && type != "custom") {
      tool["type"].unsupported("function, custom or namespace");
    }
    Json function = type == "custom" ? function_for_custom(tool) : function_of(tool, "parameters");
    const std::string name = function_name(space, tool["name"].as_text());
    function["name"] = name;
    setting_.tools[name] = {space, tool["name"].as_text(), type == "custom"};
    add_tool(std::move(function), tool, "parameters");
    return true;
  }

  void read_tool_choice() {
    const Fields given = body()["tool_choice"];
    Json& choice = chat()["tool_choice"];
    if (!given.is_object()) {
      choice = given.json();
    } else if (given["type"].json() != "allowed_tools") {
      choice = named_choice(given);
    } else {
      Json tools = Json::array();
      for (const Fields& tool : given.required("tools").items()) {
        if (!may_go_unused(tool.text("type"))) tools.push_back(named_choice(tool));
      }
      const Json allowed = {{"mode", given.text("mode", "auto")}, {"tools", std::move(tools)}};
      restate("tool_choice", {{"type", "allowed_tools"}, {"allowed_tools", allowed}},
              "tool_choice");
    }
  }

  void read_format() {
    const Fields format = body().section("text").section("format");
    if (!format || format["type"].json() == "text") return;
    if (format["type"].json() == "json_schema") return set_schema(format);
    restate("response_format", format.json(), format.name());
  }

  Json with_instructions() const {
    Json messages = history_["messages"];
    std::string text = body().text("instructions");
    if (text.empty()) return messages;
    if (!messages.empty() && messages.front()["role"] == "system") {
      join(text, messages.front()["content"].get<std::string>(), "\n\n");
      messages.erase(0);
    }
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", std::move(text)}});
    return messages;
  }

  Json echo_of(const std::string& model, const SamplingParams& sampling) {
    // As a double, a float of 0.7 would show its last bits.
    const auto shortest = [](float value) { return Json::parse(fmt::format("{}", value)); };
    Json echo = {{"instructions", nullptr},
                 {"max_output_tokens", nullptr},
                 {"max_tool_calls", nullptr},
                 {"metadata", Json::object()},
                 {"parallel_tool_calls", true},
                 {"previous_response_id", nullptr},
                 {"prompt_cache_key", nullptr},
                 {"reasoning", {{"effort", nullptr}, {"summary", nullptr}}},
                 {"safety_identifier", nullptr},
                 {"temperature", shortest(sampling.temperature)},
                 {"text", Json::object()},
                 {"tool_choice", "auto"},
                 {"top_p", shortest(sampling.top_p)},
                 {"truncation", "disabled"},
                 {"user", nullptr}};
    for (auto& [key, value] : echo.get_ref<Json::object_t&>()) {
      if (const Json* given = body().find(key)) value = *given;
    }
    if (!body()["text"].has("format")) echo["text"]["format"]["type"] = "text";
    echo["model"] = model;
    echo["background"] = false;
    echo["store"] = setting_.shelf.store != nullptr;
    echo["tools"] = std::move(offered_);
    return echo;
  }

  Json history_;
  Json offered_ = Json::array();
  ResponseSetting setting_;
  bool has_store_ = false;
  std::optional<int> max_tokens_;
};

std::shared_ptr<const StoredResponse> require_stored(const Shelf& shelf, const std::string& id) {
  if (auto response = shelf.find(id)) return response;
  throw openai::Refusal(404, "response_not_found",
                        fmt::format("no response {} is stored for this API key", describe(id)));
}

}  // namespace

openai::Dialect responses_dialect(Shelf shelf) {
  return {.reader = [shelf](const Fields& body) {
    return std::make_unique<ResponsesReader>(body, shelf);
  }};
}

std::string get_response(const Shelf& shelf, const std::string& id) {
  return require_stored(shelf, id)->body;
}

std::string delete_response(const Shelf& shelf, const std::string& id) {
  require_stored(shelf, id);
  shelf.store->erase(shelf.key, id);
  return to_text({{"id", id}, {"object", "response.deleted"}, {"deleted", true}});
}

}  // namespace lockstep::dialects
