#include "launch/openai/answer_form.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "core/fail.h"

namespace lockstep::openai {
namespace {

/// A schema, or its text. Keys keep their order, since the model writes properties in that order.
std::string read_schema(const Fields& given) {
  if (given.is_object() || given.json().is_boolean()) return to_text(given.json());
  if (!given.is_text()) given.must_be("a JSON Schema");
  const Json schema = parse_json_field(given.as_text(), given.name());
  if (!schema.is_object() && !schema.is_boolean()) {
    reject_type(given.name(), schema, "a JSON Schema");
  }
  return given.as_text();
}

std::optional<StructuredOutputs> read_response_format(const Fields& body) {
  const Fields format = body["response_format"];
  if (!format) return std::nullopt;
  const Fields type = format["type"];
  if (type.json() == "text") return std::nullopt;
  if (type.json() == "json_object") return StructuredOutputs{.json_object = true};
  if (type.json() != "json_schema") type.must_be(R"("text", "json_object" or "json_schema")");
  return StructuredOutputs{.json = read_schema(format.required("json_schema")["schema"])};
}

std::optional<StructuredOutputs> read_structured_outputs(const Fields& body) {
  const Fields given = body["structured_outputs"];
  for (const char* key : {"structural_tag", "whitespace_pattern", "disable_any_whitespace",
                          "disable_additional_properties"}) {
    if (const Fields value = given[key]; value && value.json() != false) {
      value.complain("is not supported; leave it out");
    }
  }
  StructuredOutputs form;
  if (given.has("json")) form.json = read_schema(given["json"]);
  form.json_object = given.flag("json_object", false);
  form.regex = given.text("regex");
  if (given.has("regex") && form.regex.empty()) given["regex"].must_be("a pattern");
  form.choice = given.texts("choice");
  if (given.has("choice") && form.choice.empty()) {
    given["choice"].must_be("a list of at least one string");
  }
  int count = !form.json.empty() + form.json_object + !form.regex.empty() + !form.choice.empty();
  for (const Fields& grammar : {given["grammar"], body["guided_grammar"]}) {
    if (!grammar) continue;
    if (!grammar.is_text() || grammar.as_text().empty()) grammar.must_be("a grammar in EBNF");
    form.grammar = grammar.as_text();
    ++count;
  }
  if (count > 1) {
    reject_field(
        "structured_outputs",
        "structured_outputs has {} of json, json_object, regex, choice and grammar; keep one",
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
  const Fields choice = body["tool_choice"];
  if (!choice.is_object()) return choice.json() == "required";
  return !choice.has("allowed_tools") || choice["allowed_tools"].text("mode") == "required";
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
  if (body.has("guided_grammar")) return "guided_grammar";
  return read_structured_outputs(body) ? "structured_outputs" : "tools";
}

}  // namespace lockstep::openai
