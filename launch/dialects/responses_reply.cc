#include <fmt/core.h>

#include <cstdint>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "launch/dialects/block_writer.h"
#include "launch/dialects/responses.h"
#include "launch/openai/json_writer.h"

namespace lockstep::dialects {
namespace {

using Kind = Block::Kind;

Json part_of(const Block& block) {
  if (block.kind == Kind::reasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
  return {{"type", "output_text"},
          {"text", block.text},
          {"annotations", Json::array()},
          {"logprobs", Json::array()}};
}

/// The text for a custom tool. If the model gave other arguments, the tool gets to refuse them.
std::string input_of(const Block& call) {
  try {
    const Json arguments = parse_json(call.text, "the arguments");
    return Fields(arguments)["input"].as_text();
  } catch (const Error&) {
    return call.text;
  }
}

class ResponsesWriter final : public BlockWriter {
 public:
  ResponsesWriter(const openai::ParsedRequest& request, ResponseSetting setting)
      : BlockWriter(request), setting_(std::move(setting)), created_(stamp_time(request.stamps)) {}

  bool repeats_much() const override { return setting_.echo.size() > size_t{1} << 20; }

 private:
  // It is stored before the client has it, so the next request is sure to find it.
  std::string conclude() override {
    Json state = {{"status", status()}, {"usage", usage_json()}};
    if (ending().finish_reason == FinishReason::stop) {
      state["completed_at"] = int64_t{std::time(nullptr)};
    } else {
      state["incomplete_details"]["reason"] = "max_output_tokens";
    }
    for (size_t index = 0; index < blocks().size(); ++index) {
      state["output"].push_back(item(index, /*closed=*/true));
    }
    std::string body = response(state);
    if (const Shelf& shelf = setting_.shelf; shelf.store) {
      shelf.store->put(shelf.key, {setting_.id, std::move(setting_.history), body});
    }
    return body;
  }

  void on_start() override {
    const std::string begun = response(Json::object());
    send_response("response.created", begun);
    send_response("response.in_progress", begun);
  }

  void on_open(size_t index) override {
    send_event("response.output_item.added",
               {{"output_index", index}, {"item", item(index, /*closed=*/false)}});
    const Block& block = blocks()[index];
    if (block.kind == Kind::call) return;
    send_about(index, "response.content_part.added", "part", part_of(block));
  }

  void on_growth(size_t index, const std::string& piece) override {
    const Block& block = blocks()[index];
    if (!is_custom(block)) send_about(index, subject(block) + ".delta", "delta", piece);
  }

  void on_close(size_t index) override {
    const Block& block = blocks()[index];
    const std::string done = subject(block) + ".done";
    if (is_custom(block)) {
      const std::string input = input_of(block);
      send_about(index, subject(block) + ".delta", "delta", input);
      send_about(index, done, "input", input);
    } else if (block.kind == Kind::call) {
      send_about(index, done, "arguments", block.text);
    } else {
      send_about(index, done, "text", block.text);
      send_about(index, "response.content_part.done", "part", part_of(block));
    }
    send_event("response.output_item.done",
               {{"output_index", index}, {"item", item(index, /*closed=*/true)}});
  }

  void on_end() override { send_response("response." + status(), conclude()); }

  void on_failure(const std::exception& error) override {
    if (!started()) on_start();
    Json details = parse_json(openai::error_reply(error).body, "an error reply")["error"];
    details.erase("type");
    send_event("error", details);
    const Json cause = {{"code", "server_error"}, {"message", details["message"]}};
    send_response("response.failed", response({{"status", "failed"}, {"error", cause}}));
  }

  std::string status() const {
    return ending().finish_reason == FinishReason::stop ? "completed" : "incomplete";
  }

  /// `state` has the members that differ from those of one that has just begun.
  std::string response(const Json& state) const {
    Json head = {{"id", setting_.id},
                 {"object", "response"},
                 {"created_at", created_},
                 {"completed_at", nullptr},
                 {"status", "in_progress"},
                 {"error", nullptr},
                 {"incomplete_details", nullptr},
                 {"output", Json::array()},
                 {"usage", nullptr}};
    head.update(state);
    openai::JsonWriter out;
    out.object([&] {
      out.members(head);
      out.verbatim(setting_.echo);
    });
    return out.take();
  }

  Json item(size_t index, bool closed) const {
    const Block& block = blocks()[index];
    Json item = {{"id", item_id(index)},
                 {"status", !closed     ? "in_progress"
                            : block.cut ? "incomplete"
                                        : "completed"}};
    if (block.kind != Kind::call) {
      item.update(block.kind == Kind::text
                      ? Json{{"type", "message"}, {"role", "assistant"}}
                      : Json{{"type", "reasoning"}, {"summary", Json::array()}});
      item["content"] = closed ? Json::array({part_of(block)}) : Json::array();
      return item;
    }
    const ToolOrigin tool = origin(block);
    item["type"] = tool.custom ? "custom_tool_call" : "function_call";
    item["call_id"] = block.call_id;
    item["name"] = tool.name;
    if (!tool.space.empty()) item["namespace"] = tool.space;
    item[tool.custom ? "input" : "arguments"] = tool.custom ? input_of(block) : block.text;
    return item;
  }

  /// It holds the response's id, so that an `item_reference` needs no index of its own.
  std::string item_id(size_t index) const {
    const Block& block = blocks()[index];
    const char* prefix = block.kind == Kind::text        ? "msg"
                         : block.kind == Kind::reasoning ? "rs"
                         : is_custom(block)              ? "ctc"
                                                         : "fc";
    return fmt::format("{}{}_{}", prefix, setting_.id.substr(setting_.id.find('_')), index);
  }

  ToolOrigin origin(const Block& call) const {
    const auto found = setting_.tools.find(call.name);
    return found == setting_.tools.end() ? ToolOrigin{.name = call.name} : found->second;
  }

  bool is_custom(const Block& block) const {
    return block.kind == Kind::call && origin(block).custom;
  }

  /// What the events of a block's text are named after.
  std::string subject(const Block& block) const {
    if (block.kind == Kind::text) return "response.output_text";
    if (block.kind == Kind::reasoning) return "response.reasoning_text";
    return is_custom(block) ? "response.custom_tool_call_input"
                            : "response.function_call_arguments";
  }

  Json usage_json() const {
    return {{"input_tokens", usage().prompt_tokens},
            {"input_tokens_details",
             {{"cached_tokens", usage().cached_tokens}, {"cache_write_tokens", 0}}},
            {"output_tokens", usage().completion_tokens},
            {"output_tokens_details", {{"reasoning_tokens", usage().reasoning_tokens}}},
            {"total_tokens", usage().prompt_tokens + usage().completion_tokens}};
  }

  template <typename Fill>
  void send_numbered(const std::string& type, const Fill& fill) {
    openai::JsonWriter out;
    out.object([&] {
      out.members({{"type", type}, {"sequence_number", sequence_number_++}});
      fill(out);
    });
    send(type, out.take());
  }

  void send_event(const std::string& type, const Json& members) {
    send_numbered(type, [&](openai::JsonWriter& out) { out.members(members); });
  }

  void send_response(const std::string& type, const std::string& body) {
    send_numbered(type, [&](openai::JsonWriter& out) { out.key("response").verbatim(body); });
  }

  /// An event within one item.
  void send_about(size_t index, const std::string& type, const char* key, const Json& value) {
    const Block& block = blocks()[index];
    Json members = {{"item_id", item_id(index)}, {"output_index", index}, {key, value}};
    if (block.kind != Kind::call) members["content_index"] = 0;
    if (type.starts_with("response.output_text")) members["logprobs"] = Json::array();
    if (type == "response.function_call_arguments.done") members["name"] = origin(block).name;
    send_event(type, members);
  }

  ResponseSetting setting_;
  const int64_t created_;
  int sequence_number_ = 0;
};

}  // namespace

std::unique_ptr<openai::Writer> responses_writer(const openai::ParsedRequest& request,
                                                 ResponseSetting setting) {
  return std::make_unique<ResponsesWriter>(request, std::move(setting));
}

std::string response_of_item(std::string_view item_id) {
  const size_t first = item_id.find('_');
  if (first == std::string_view::npos) return {};
  return fmt::format("resp{}", item_id.substr(first, item_id.rfind('_') - first));
}

}  // namespace lockstep::dialects
