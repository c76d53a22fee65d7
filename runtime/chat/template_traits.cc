#include "runtime/chat/template_traits.h"

#include <fmt/core.h>

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "runtime/chat/reasoning_parser.h"

namespace lockstep::chat {
namespace {

constexpr std::string_view kTools = R"({"tools": [{"type": "function", "function": {
  "name": "probe_tool", "description": "A tool.", "parameters": {"type": "object",
  "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}}}]})";
constexpr std::string_view kQuestion = R"({"role": "user", "content": "Hello"})";

/// Nothing if the template refuses.
std::optional<std::string> render(const Tokenizer& tokenizer, std::string_view messages,
                                  std::string_view variables = kTools) {
  try {
    return tokenizer.render_chat(
        {.messages_json = fmt::format("[{}]", messages), .variables_json = std::string(variables)});
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool holds(const std::optional<std::string>& text, std::initializer_list<std::string_view> any) {
  return text && std::ranges::any_of(any, [&](std::string_view part) {
           return text->find(part) != std::string::npos;
         });
}

std::string sample_call(std::string_view id, std::string_view value, bool text_arguments) {
  const std::string arguments = text_arguments ? fmt::format(R"("{{\"x\": \"{}\"}}")", value)
                                               : fmt::format(R"({{"x": "{}"}})", value);
  return fmt::format(R"({{"id": "{}", "type": "function",
                     "function": {{"name": "probe_tool", "arguments": {}}}}})",
                     id, arguments);
}

std::string having_called(std::string_view calls) {
  return fmt::format(R"({}, {{"role": "assistant", "content": "", "tool_calls": [{}]}})", kQuestion,
                     calls);
}

/// Notes how the template wants calls, and returns its rendering of one, if it has any.
std::string probe_calls(const Tokenizer& tokenizer, TemplateTraits& traits) {
  for (const bool text_arguments : {false, true}) {
    for (const bool short_ids : {false, true}) {
      const std::string id(short_ids ? kShortId : 3 * kShortId, 'a');
      const std::string call = sample_call(id, "probe_argument", text_arguments);
      const std::string asked = having_called(call);
      const std::string answered = fmt::format(
          R"({}, {{"role": "tool", "tool_call_id": "{}", "name": "probe_tool",
          "content": "probe_result"}})",
          asked, id);
      std::optional<std::string> text = render(tokenizer, answered);
      if (!text) text = render(tokenizer, asked);
      if (!holds(text, {"probe_argument"})) continue;
      traits.shows_calls = true;
      traits.shows_results = holds(text, {"probe_result"});
      traits.text_arguments = text_arguments;
      traits.short_ids = short_ids;
      const std::string second = sample_call(id, "probe_second", text_arguments);
      traits.single_calls = !holds(
          render(tokenizer, having_called(fmt::format("{}, {}", call, second))), {"probe_second"});
      return text.value_or("");
    }
  }
  traits.shows_results =
      holds(render(tokenizer, fmt::format(R"({}, {{"role": "assistant", "content": "Wait"}},
                                          {{"role": "tool", "content": "probe_result"}})",
                                          kQuestion)),
            {"probe_result"}) &&
      traits.shows_tools;
  return {};
}

const CallSyntax* syntax_of(const std::string& sample) {
  // Mistral, Qwen3-Coder, GLM, DeepSeek, gpt-oss, Phi-4 and Granite, Kimi, and FunctionGemma.
  if (holds(sample, {"[TOOL_CALLS]", "<function=", "<arg_key>", "tool▁call", "<|channel|>",
                     "<|tool_call", "<start_function_call>"})) {
    return nullptr;
  }
  if (holds(sample, {kHermes.open})) return &kHermes;
  const bool llama =
      holds(sample, {kLlama3.open, "<|start_header_id|>", R"("parameters": {"x": "probe_arg)"});
  return llama ? &kLlama3 : &kHermes;
}

}  // namespace

TemplateTraits probe_template(const Tokenizer& tokenizer) {
  TemplateTraits traits;
  const std::string with_system =
      fmt::format(R"({{"role": "system", "content": "probe_system"}}, {})", kQuestion);
  traits.shows_system = holds(render(tokenizer, with_system, ""), {"probe_system"});
  // One that refuses the sample gets the client's tools, and can say what is wrong with them.
  const std::optional<std::string> offered = render(tokenizer, kQuestion);
  traits.shows_tools = !offered || holds(offered, {"probe_tool"});
  const std::string called = probe_calls(tokenizer, traits);
  traits.syntax = syntax_of(offered.value_or("") + called);
  traits.knows_thinking = holds(tokenizer.info_json(), {kThink, kThinkEnd}) ||
                          tokenizer.encode(kThinkEnd, /*add_special_tokens=*/false).size() == 1;
  return traits;
}

}  // namespace lockstep::chat
