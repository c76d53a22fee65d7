#include "launch/dialects/responses_input.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/fail.h"
#include "launch/dialects/conversation.h"
#include "launch/dialects/responses.h"

namespace lockstep::dialects {
namespace {

/// Of what one request takes from the store. It is the limit on a body.
constexpr size_t kMaxRecalledBytes = size_t{16} << 20;

std::string text_of(const Fields& content, bool is_result = false) {
  if (content.is_text()) return content.as_text();
  std::string text;
  for (const Fields& part : content.items("a string or a list of parts")) {
    const std::string type = part["type"].as_text();
    if (type == "text" || type.ends_with("_text")) {
      join(text, part["text"].as_text());
    } else if (type == "refusal") {
      join(text, part["refusal"].as_text());
    } else if (is_result && (type == "input_image" || type == "input_file")) {
      join(text, kUnseenResult);
    } else {
      part["type"].unsupported("input_text");
    }
  }
  return text;
}

// A stored response may have come in a front's order, which any client can write.

/// Throws unless it has what `Conversation` takes for granted.
void check_stored_messages(const Fields& messages) {
  if (!messages.is_list()) messages.must_be("a list");
  for (const Fields& message : messages.items()) {
    message.as_object()["content"].as_text();
    if (message["role"].as_text() == "tool") message.required("tool_call_id");
    for (const Fields& call : message["tool_calls"].items()) call.as_object().required("id");
  }
}

/// Throws unless each has an id, and none refers to another.
void check_stored_items(const Fields& items) {
  for (const Fields& item : items.items()) {
    item.as_object()["id"].as_text();
    if (item["type"].as_text() == "item_reference") item["type"].must_be("that of an output");
  }
}

class HistoryReader {
 public:
  explicit HistoryReader(const Shelf& shelf) : shelf_(shelf) {}

  void go_on_from(const Fields& id) {
    const std::shared_ptr<const StoredResponse> previous = shelf_.find(id.as_text());
    if (!previous) {
      throw openai::Refusal(
          400, "previous_response_not_found",
          fmt::format("no response {} is stored for this API key; send the conversation in input",
                      describe(id.json())),
          id.name());
    }
    Json history = recall(previous->history, id);
    check_stored_messages(Fields::of(history["messages"], id.name()));
    conversation_ = Conversation(std::move(history["messages"]));
    tools_ = std::move(history["tools"]);
    for (const Json& item : output_of(*previous, id)) add(Fields(item, id.name()));
  }

  void add_input(const Fields& input) {
    if (input.is_text()) return conversation_.add_user(input.as_text());
    for (const Fields& item : input.items("a string or a list of items")) add(item.as_object());
  }

  Json take() { return {{"messages", conversation_.take()}, {"tools", std::move(tools_)}}; }

 private:
  void add(const Fields& item) {
    const bool refers = item.has("id") && !item.has("role");
    const std::string type = item.text("type", refers ? "item_reference" : "message");
    if (type == "message") {
      add_message(item);
    } else if (type == "reasoning") {
      const std::string text = text_of(item["content"]);
      conversation_.add_reasoning(text.empty() ? text_of(item["summary"]) : text);
    } else if (type == "function_call") {
      add_call(item, item["arguments"].as_text());
    } else if (type == "custom_tool_call") {
      add_call(item, {{"input", item["input"].as_text()}});
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      conversation_.add_result(item["call_id"].as_text(),
                               text_of(item.required("output"), /*is_result=*/true));
    } else if (type == "additional_tools") {
      for (const Fields& tool : item["tools"].items()) tools_.push_back(tool.json());
    } else if (type == "item_reference") {
      add_reference(item["id"]);
    } else {
      item["type"].unsupported(
          "messages, reasoning, and calls of your own tools with their output");
    }
  }

  void add_message(const Fields& item) {
    const Fields role = item["role"];
    const std::string text = text_of(item.required("content"));
    if (role.json() == "user") return conversation_.add_user(text);
    if (role.json() == "assistant") return conversation_.add_answer(text);
    if (role.json() == "system" || role.json() == "developer")
      return conversation_.add_system(text);
    role.must_be(R"("user", "assistant", "system" or "developer")");
  }

  void add_call(const Fields& item, const Json& arguments) {
    conversation_.add_call(item["call_id"].as_text(),
                           function_name(item.text("namespace"), item["name"].as_text()),
                           arguments);
  }

  void add_reference(const Fields& id) {
    if (const auto response = shelf_.find(response_of_item(id.as_text()))) {
      for (const Json& item : output_of(*response, id)) {
        if (item["id"] != id.json()) continue;
        count(to_text(item).size(), id);
        return add(Fields(item, id.name()));
      }
    }
    id.complain(fmt::format("is {}, but no such item is stored for this API key; send the item",
                            describe(id.json())));
  }

  const Json& output_of(const StoredResponse& response, const Fields& field) {
    Json& output = outputs_[response.id];
    if (!output.is_null()) return output;
    output = std::move(recall(response.body, field)["output"]);
    check_stored_items(Fields::of(output, field.name()));
    return output;
  }

  Json recall(const std::string& stored, const Fields& field) {
    count(stored.size(), field);
    return parse_json(stored, "a stored response");
  }

  void count(size_t bytes, const Fields& field) {
    recalled_bytes_ += bytes;
    if (recalled_bytes_ <= kMaxRecalledBytes) return;
    field.complain(
        fmt::format("takes the stored text past the limit of {} bytes; send a shorter "
                    "conversation in input",
                    kMaxRecalledBytes));
  }

  const Shelf& shelf_;
  Conversation conversation_;
  Json tools_ = Json::array();
  std::map<std::string, Json> outputs_;  ///< Of the stored responses that have been read.
  size_t recalled_bytes_ = 0;
};

}  // namespace

Json read_history(const Fields& body, const Shelf& shelf) {
  HistoryReader reader(shelf);
  const Fields previous = body["previous_response_id"];
  if (previous) reader.go_on_from(previous);
  reader.add_input(previous ? body["input"] : body.required("input"));
  return reader.take();
}

std::string function_name(std::string_view space, std::string_view name) {
  return fmt::format("{}{}{}", space, space.empty() || space.ends_with("__") ? "" : "__", name);
}

}  // namespace lockstep::dialects
