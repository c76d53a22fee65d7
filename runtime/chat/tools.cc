#include "runtime/chat/tools.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "runtime/chat/call_writer.h"
#include "runtime/grammar/schema/loosening.h"

namespace lockstep::chat {
namespace {

constexpr size_t kMaxTools = 1024;
constexpr size_t kMaxNameBytes = 256;

bool is_among(std::string_view key, std::initializer_list<std::string_view> keys) {
  return std::ranges::find(keys, key) != keys.end();
}

/// Makes the references in a schema hold once it stands at `place` in another.
void rebase(Json& schema, const std::string& place) {
  if (schema.is_array()) {
    for (Json& item : schema) rebase(item, place);
  }
  if (!schema.is_object()) return;
  // Under an id of its own, references start from that subschema, wherever it stands.
  const auto id = schema.find("$id");
  if (id != schema.end() && id->is_string() && !id->get<std::string>().starts_with('#')) return;
  for (auto& [key, value] : schema.get_ref<Json::object_t&>()) {
    if (key == "$ref" && value.is_string()) {
      auto& target = value.get_ref<std::string&>();
      if (target == "#" || target.starts_with("#/")) target.replace(0, 1, place);
    } else if (is_among(key, {"properties", "patternProperties", "dependentSchemas", "$defs",
                              "definitions"})) {
      for (Json& member : value) rebase(member, place);  // Their keys are names, not keywords.
    } else if (!is_among(key, {"const", "enum", "default", "examples"})) {
      rebase(value, place);
    }
  }
}

/// Adds a whole schema to `definitions`, and returns a reference to it. The keys are distinct.
Json define(Json& definitions, const std::string& key, Json schema, bool strict = true) {
  const std::string place = "#/$defs/" + key;
  if (schema.is_object()) {
    schema.erase("$schema");
    schema.erase("$id");
    schema.erase(grammar::loose_keyword);
    if (!strict) schema[grammar::loose_keyword] = true;
  }
  rebase(schema, place);
  definitions[key] = std::move(schema);
  return {{"$ref", place}};
}

/// A name that needs no escapes serves as its own key, which helps in messages about its schema.
std::string key_of(const std::string& name, size_t index) {
  const bool plain = std::ranges::all_of(
      name, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; });
  return plain ? name : fmt::format("tool.{}", index);
}

Json read_parameters(const Fields& function) {
  const Fields given = function["parameters"];
  if (const Fields type = given["type"]; type && type.json() != "object")
    type.must_be("\"object\"");
  Json schema = given ? given.json() : Json::object();
  const auto has = [&](const char* key) { return schema.contains(key); };
  const bool composed = has("$ref") || has("anyOf") || has("oneOf") || has("allOf");
  const bool takes_nothing = schema.empty() || (has("properties") && schema["properties"].empty());
  if (takes_nothing && !composed && !has("additionalProperties"))
    schema["additionalProperties"] = false;
  schema["type"] = "object";
  return schema;
}

/// From `{"type": "function", "function": {"name": ...}}`.
std::string read_name(const Fields& tool) {
  if (const Fields type = tool["type"]; type && type.json() != "function") {
    type.must_be("\"function\"");
  }
  const Fields name = tool.required("function")["name"];
  if (name.as_text().empty()) name.complain("is required");
  return name.as_text();
}

}  // namespace

Tools::Tools(const ChatRequest& request) : parallel_(request.parallel_tool_calls) {
  if (!request.tools_json.empty()) given_ = parse_json_field(request.tools_json, "tools");
  if (!given_.is_array()) reject_type("tools", given_, "a list of tools");
  if (given_.size() > kMaxTools) {
    reject_field("tools", "tools lists {} tools, but the limit is {}; offer fewer", given_.size(),
                 kMaxTools);
  }
  std::set<std::string> seen;
  for (const Json& given : given_) {
    const std::string field = fmt::format("tools[{}]", callable_.size());
    Tool& tool = callable_.emplace_back(read_tool(given, field));
    tool.place = callable_.size() - 1;
    if (!seen.insert(tool.name).second) {
      reject_field(field + ".function.name", "tools has two named {}; give each its own name",
                   describe(tool.name));
    }
  }
  choose(request);
}

Tools::Tool Tools::read_tool(const Json& given, const std::string& field) {
  const Fields tool(given, field);
  const std::string name = read_name(tool);
  const Fields function = tool["function"];
  if (name.size() > kMaxNameBytes) {
    function["name"].must_be(fmt::format("at most {} bytes", kMaxNameBytes));
  }
  return {name, read_parameters(function), function.flag("strict", false)};
}

void Tools::choose(const ChatRequest& request) {
  std::string choice = request.tool_choice;
  if (choice.starts_with('{')) choice = narrow(parse_json_field(choice, "tool_choice"));
  if (!is_among(choice, {"", "none", "auto", "required"})) {
    reject_type("tool_choice", choice, R"("none", "auto", "required" or a function)");
  }
  if (!request.tool_name.empty()) choice = narrow({{"function", {{"name", request.tool_name}}}});
  if (choice == "required") {
    if (callable_.empty()) {
      reject_field("tool_choice", "tool_choice is \"required\", but there are no tools");
    }
    choice_ = Choice::required;
  } else if (choice != "none" && !callable_.empty()) {
    choice_ = Choice::automatic;
  }
}

std::string Tools::narrow(const Json& given) {
  const Fields choice(given, "tool_choice");
  const Fields type = choice["type"];
  if (!type || type.json() == "function") {
    keep_only({read_name(choice)});
    parallel_ = false;
    return "required";
  }
  if (type.json() != "allowed_tools") type.must_be(R"("function" or "allowed_tools")");
  const Fields allowed = choice.required("allowed_tools");
  std::string mode = allowed.text("mode", "auto");
  if (!is_among(mode, {"auto", "required"})) allowed["mode"].must_be(R"("auto" or "required")");
  std::set<std::string> names;
  for (const Fields& tool : allowed.required("tools").items("a list of tools")) {
    names.insert(read_name(tool));
  }
  keep_only(names);
  return mode;
}

void Tools::keep_only(const std::set<std::string>& names) {
  std::set<std::string> known;
  for (const Tool& tool : callable_) known.insert(tool.name);
  for (const std::string& name : names) {
    if (known.contains(name)) continue;
    reject_field("tool_choice", "tool_choice names {}, which is not among the tools",
                 describe(name));
  }
  std::erase_if(callable_, [&](const Tool& tool) { return !names.contains(tool.name); });
}

std::vector<Callable> Tools::callables(const CallFormat& format) const {
  const bool needs_types = format.graph.find(Part::Kind::value) != nullptr;
  std::vector<Callable> tools;
  tools.reserve(callable_.size());
  for (const Tool& tool : callable_) {
    tools.push_back({.name = tool.name});
    if (needs_types) tools.back().types = {tool.parameters, tool.parameters};
  }
  return tools;
}

Json Tools::any_call(const CallFormat& format, Json& definitions, bool only_strict) const {
  const std::string arguments(format.arguments_key);
  Json calls = Json::array();
  for (const Tool& tool : callable_) {
    Json call;
    call["type"] = "object";
    call["properties"]["name"]["const"] = tool.name;
    call["properties"][arguments] =
        only_strict && !tool.strict
            ? Json{{"type", "object"}}
            : define(definitions, key_of(tool.name, calls.size()), tool.parameters, tool.strict);
    call["required"] = Json::array({"name", arguments});
    call["additionalProperties"] = false;
    calls.push_back(std::move(call));
  }
  return {{"anyOf", std::move(calls)}};
}

std::string Tools::call_schema(const CallFormat& format) const {
  Json definitions;
  Json schema = any_call(format, definitions);
  schema["$defs"] = std::move(definitions);
  return to_text(schema);
}

std::string Tools::opened_call_schema(const CallFormat& format) const {
  if (callable_.size() == given_.size() && std::ranges::none_of(callable_, &Tool::strict))
    return {};
  Json definitions = Json::object();
  Json schema = any_call(format, definitions, /*only_strict=*/true);
  schema["$defs"] = std::move(definitions);
  return to_text(schema);
}

std::string Tools::call_or_answer_schema(const CallFormat& format, const Json& answer) const {
  Json definitions;
  Json schema = any_call(format, definitions);
  schema["anyOf"].push_back(define(definitions, "the.answer", answer));
  schema["$defs"] = std::move(definitions);
  return to_text(schema);
}

std::string Tools::instructions(const CallFormat& format, const Json& shown) const {
  std::string text = "You have these tools:\n";
  for (const Tool& tool : callable_) text += to_text(shown[tool.place]["function"]) + "\n";
  return text + fmt::format("\nTo use one, write:\n{}\n{}", write_example(format),
                            choice_ == Choice::required ? "You must use one now."
                                                        : "If none is needed, just answer.");
}

}  // namespace lockstep::chat
