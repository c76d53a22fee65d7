#include "runtime/calls/call_format.h"

#include <initializer_list>

namespace lockstep::chat {
namespace {

using Kind = Part::Kind;
using Ids = CallFormat::Ids;
using Values = CallFormat::Values;
using Slot = Part::Slot;

constexpr Slot kLine{Kind::gap, "\n"};
constexpr Slot kSpace{Kind::gap, " "};
constexpr Slot kBlank{Kind::gap};
constexpr Slot kName{Kind::name};
constexpr Slot kObject{Kind::object};
constexpr Slot kArguments{Kind::arguments};
constexpr Slot kKey{Kind::key};
constexpr Slot kValue{Kind::value};
constexpr Slot kValueOnLines{Kind::value, "\n"};
constexpr Slot kString{Kind::string_value};
constexpr Slot kJson{Kind::json_value};
constexpr Slot kDone{Kind::done};
constexpr Slot kId{Kind::word, "[0-9A-Za-z]{9}"};
constexpr Slot kIndex{Kind::word, "0|[1-9][0-9]{0,4}"};

Part either(std::initializer_list<Pattern> branches) { return {Kind::either, branches}; }
Part all(const Pattern& parts) { return either({parts}); }
Part unoffered(const Pattern& parts) { return {Kind::unoffered, std::vector<Pattern>(1, parts)}; }
Part parameters(const Pattern& each) { return {Kind::parameters, std::vector<Pattern>(1, each)}; }
Part calls(const Pattern& each, const Pattern& between) {
  return {Kind::calls, std::vector<Pattern>{each, between}};
}

Part list_of_objects() {
  return all({"[", kBlank, calls({kObject}, {kBlank, ",", kSpace}), kBlank, "]"});
}

Pattern qwen_xml(const char* open, Slot value, const char* close) {
  const Part arguments = parameters({"<parameter=", kKey, ">", value, "</parameter>", kLine});
  return {calls(
      {open, kLine, "<function=", kName, ">", kLine, arguments, "</function>", kDone, kLine, close},
      {kLine})};
}

Pattern deepseek(const Part& call) {
  return {"<｜tool▁calls▁begin｜>", kBlank,
          calls({"<｜tool▁call▁begin｜>", call, kBlank, "<｜tool▁call▁end｜>"},
                {either({{}, {kLine}})}),
          kBlank, "<｜tool▁calls▁end｜>"};
}

Pattern dsml(const char* open, const char* close) {
  const char* end = "</｜DSML｜parameter>";
  const Part arguments =
      parameters({"<｜DSML｜parameter name=\"", kKey, "\" string=\"",
                  either({{"true\">", kString, end}, {"false\">", kJson, end}}), kLine});
  return {
      open, kLine,
      calls({"<｜DSML｜invoke name=\"", kName, "\">", kLine, arguments, "</｜DSML｜invoke>", kDone},
            {kLine}),
      kLine, close};
}

Pattern harmony() {
  const Part body =
      all({either({{kSpace, "<|constrain|>", kBlank, "json"}, {" json"}, {unoffered({" code"})}}),
           kBlank, "<|message|>", kBlank, kArguments});
  const Part channel = either({{"<|channel|>commentary"}, {"<|channel|>analysis"}});
  return {either({{"<|channel|>commentary to=functions.", kName, body},
                  {"<|channel|>analysis to=functions.", kName, body},
                  {" to=functions.", kName, kBlank, channel, body}}),
          unoffered({"<|call|>"})};
}

Pattern mistral() {
  const Part id = either({{}, {"[CALL_ID]", kId}});
  return {
      either({{calls({"[TOOL_CALLS]", kBlank, kName, id, "[ARGS]", kBlank, kArguments}, {kBlank})},
              {"[TOOL_CALLS]", kSpace, list_of_objects()}})};
}

/// Where several would read a template's calls, the first is taken.
std::vector<CallFormat> all_formats() {
  return {
      {.names = {"hermes", "granite4", "qwen3_json"},
       .pattern = {calls({"<tool_call>", kLine, kObject, kDone, kLine, "</tool_call>"}, {kLine})}},
      {.names = {"llama3_json", "llama4_json"},
       .pattern = {calls({either({{kObject}, {"<|python_tag|>", kLine, kObject}})},
                         {either({{kLine}, {kBlank, either({{";"}, {","}}), kSpace}})})},
       .arguments_key = "parameters"},
      {.names = {"internlm"},
       .pattern = {calls({"<|action_start|><|plugin|>", kLine, kObject, kDone, "<|action_end|>"},
                         {kLine})},
       .signs = {"<|action_start|><|plugin|>"},
       .arguments_key = "parameters"},
      {.names = {"mimo"},
       .pattern = qwen_xml("<tool_call>", kValue, "</tool_call>"),
       .ends_reasoning = true},
      {.names = {"qwen3_coder", "qwen3_xml", "step3p5", "step5"},
       .pattern = qwen_xml("<tool_call>", kValueOnLines, "</tool_call>"),
       .signs = {"<tool_call>\n<function="},
       .ends_reasoning = true,
       .values = Values::python_words},
      {.names = {"glm45", "glm47", "ling3", "poolside_v1"},
       .pattern = {calls({"<tool_call>", kBlank, kName, kLine,
                          parameters({"<arg_key>", kKey, "</arg_key>", kLine, "<arg_value>", kValue,
                                      "</arg_value>", kLine}),
                          "</tool_call>", kDone},
                         {kLine})},
       .signs = {"<arg_key>"},
       .ends_reasoning = true},
      {.names = {"gemma4"},
       .pattern = {calls({"<|tool_call>", "call:", kName, kArguments, kBlank, "<tool_call|>"},
                         {kBlank}),
                   unoffered({"<|tool_response>"})},
       .signs = {"<|tool>declaration:"},
       .quote = "<|\"|>",
       .stop = "<|tool_response>",
       .ends_reasoning = true},
      {.names = {"openai"},
       .pattern = harmony(),
       .signs = {"<|channel|>", "<|message|>"},
       .stop = "<|call|>",
       .reasoning = "openai_gptoss"},
      {.names = {"minimax_m2"},
       .pattern = {"<minimax:tool_call>", kLine,
                   calls({"<invoke name=\"", kName, "\">", kLine,
                          parameters(
                              {"<parameter name=\"", kKey, "\">", kValue, "</parameter>", kLine}),
                          "</invoke>", kDone},
                         {kLine}),
                   kLine, "</minimax:tool_call>"},
       .signs = {"<minimax:tool_call>"},
       .ends_reasoning = true},
      {.names = {"deepseek_v3"},
       .pattern = deepseek(all(
           {"function<｜tool▁sep｜>", kName, kLine, "```json", kLine, kArguments, kLine, "```"})),
       .signs = {"function<｜tool▁sep｜>"}},
      {.names = {"deepseek_v31"},
       .pattern = deepseek(all({kName, "<｜tool▁sep｜>", kBlank, kArguments})),
       .signs = {"<｜tool▁sep｜>"}},
      {.names = {"deepseek_v32"},
       .pattern = dsml("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
       .signs = {"<｜DSML｜function_calls>"}},
      {.names = {"deepseek_v4"},
       .pattern = dsml("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"),
       .signs = {"<｜DSML｜tool_calls>"}},
      {.names = {"kimi_k2"},
       .pattern = {"<|tool_calls_section_begin|>", kBlank,
                   calls({"<|tool_call_begin|>", kBlank, "functions.", kName, ":", kIndex, kBlank,
                          "<|tool_call_argument_begin|>", kBlank, kArguments, kBlank,
                          "<|tool_call_end|>"},
                         {kBlank}),
                   kBlank, "<|tool_calls_section_end|>"},
       .signs = {"<|tool_calls_section_begin|>", "tool_declare<|im_middle|>"},
       .ends_reasoning = true,
       .ids = Ids::counted},
      {.names = {"mistral"},
       .pattern = mistral(),
       .signs = {"[TOOL_CALLS]", "[AVAILABLE_TOOLS]"},
       .ends_reasoning = true,
       .ids = Ids::nine},
      {.names = {"granite"},
       .pattern = {either({{"<|tool_call|>"}, {"<tool_call>"}}), kBlank, list_of_objects()},
       .signs = {"<|tool_call|>", "available_tools<|end_of_role|>"}},
      {.names = {"seed_oss"},
       .pattern = qwen_xml("<seed:tool_call>", kValue, "</seed:tool_call>"),
       .signs = {"<seed:tool_call>"},
       .values = Values::python},
      {.names = {"xlam"}, .pattern = {either({{list_of_objects()}, {kObject}})}},
  };
}

}  // namespace

std::vector<std::string_view> CallFormat::markers() const {
  std::vector<std::string_view> texts;
  for (const Graph::Step& step : graph.steps) {
    if (step.kind == Kind::text) texts.push_back(step.text);
  }
  if (!quote.empty()) texts.push_back(quote);
  return texts;
}

std::span<const CallFormat> call_formats() {
  static const std::vector<CallFormat> formats = all_formats();
  return formats;
}

const CallFormat& hermes_format() { return call_formats().front(); }
const CallFormat& bare_format() { return call_formats().back(); }

}  // namespace lockstep::chat
