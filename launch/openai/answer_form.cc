#include "launch/openai/answer_form.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "core/fail.h"

namespace lockstep::openai {
namespace {

/// A schema, or its text. Keys keep their order, since the model writes properties in that order.
std::string read_schema(const Json& given, const std::string& field) {
  if (given.is_object() || given.is_boolean()) return to_text(given);
  if (!given.is_string()) reject_type(field, given, "a JSON Schema");
  const auto& text = given.get_ref<const std::string&>();
  const Json schema = parse_json_field(text, field);
  if (!schema.is_object() && !schema.is_boolean()) reject_type(field, schema, "a JSON Schema");
  return text;
}

std::optional<StructuredOutputs> read_response_format(const Fields& body) {
  const std::optional<Fields> format = body.object("response_format");
  if (!format) return std::nullopt;
  const Json* type = format->find("type");
  if (!type) reject_missing(format->name_of("type"));
  if (*type == "text") return std::nullopt;
  if (*type == "json_object") return StructuredOutputs{.json_object = true};
  if (*type != "json_schema") {
    reject_type(format->name_of("type"), *type, R"("text", "json_object" or "json_schema")");
  }
  const std::optional<Fields> details = format->object("json_schema");
  if (!details) reject_missing(format->name_of("json_schema"));
  const Json* schema = details->find("schema");
  if (!schema) reject_missing(details->name_of("schema"));
  return StructuredOutputs{.json = read_schema(*schema, details->name_of("schema"))};
}

std::optional<StructuredOutputs> read_structured_outputs(const Fields& body) {
  const std::optional<Fields> given = body.object("structured_outputs");
  if (!given) return std::nullopt;
  for (const char* key : {"grammar", "structural_tag", "whitespace_pattern",
                          "disable_any_whitespace", "disable_additional_properties"}) {
    if (const Json* value = given->find(key); value && *value != false) {
      reject_field(given->name_of(key), "{} is not supported; leave it out", given->name_of(key));
    }
  }
  StructuredOutputs form;
  if (const Json* json = given->find("json"))
    form.json = read_schema(*json, given->name_of("json"));
  form.json_object = given->flag("json_object").value_or(false);
  form.regex = given->text("regex").value_or("");
  if (given->find("regex") && form.regex.empty()) {
    reject_type(given->name_of("regex"), "", "a pattern");
  }
  form.choice = given->texts("choice");
  if (const Json* choice = given->find("choice"); choice && form.choice.empty()) {
    reject_type(given->name_of("choice"), *choice, "a list of at least one string");
  }
  const int count =
      !form.json.empty() + form.json_object + !form.regex.empty() + !form.choice.empty();
  if (count > 1) {
    reject_field("structured_outputs",
                 "structured_outputs has {} of json, json_object, regex and choice; keep one",
                 count);
  }
  return count == 1 ? std::optional(std::move(form)) : std::nullopt;
}

/// Where the model may call or answer, `ChatFormat` makes one schema, whose definitions are the
/// tools' and "the.answer". A refusal names its place in that.
bool points_at_tool(const Fields& body, std::string_view message) {
  constexpr std::string_view kPlace = " at #/$defs/";
  const Json* tools = body.find("tools");
  const Json* choice = body.find("tool_choice");
  if (!tools || tools->empty() || (choice && *choice == "none")) return false;
  const size_t place = message.find(kPlace);
  return place != std::string_view::npos &&
         !message.substr(place + kPlace.size()).starts_with("the.answer");
}

bool must_call(const Fields& body) {
  const Json* choice = body.find("tool_choice");
  if (!choice || !choice->is_object()) return choice && *choice == "required";
  const std::optional<Fields> allowed = Fields(*choice).object("allowed_tools");
  return !allowed || allowed->text("mode") == "required";
}

}  // namespace

StructuredOutputs read_answer_form(const Fields& body) {
  std::optional<StructuredOutputs> openai = read_response_format(body);
  std::optional<StructuredOutputs> vllm = read_structured_outputs(body);
  if (openai && vllm) {
    reject_field("structured_outputs",
                 "structured_outputs and response_format both constrain the answer; keep one");
  }
  return openai ? std::move(*openai) : std::move(vllm).value_or(StructuredOutputs());
}

std::string field_behind_form(const Fields& body, std::string_view message) {
  if (must_call(body)) return "tools";
  if (points_at_tool(body, message)) return "tools";
  if (read_response_format(body)) return "response_format";
  return read_structured_outputs(body) ? "structured_outputs" : "tools";
}

}  // namespace lockstep::openai
