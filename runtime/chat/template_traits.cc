#include "runtime/chat/template_traits.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/fail.h"
#include "core/json.h"
#include "core/text/utf8.h"
#include "runtime/chat/call_ids.h"
#include "runtime/chat/call_parser.h"

namespace lockstep::chat {
namespace {

constexpr std::string_view kTools = R"({"tools": [{"type": "function", "function": {
  "name": "probe_tool", "description": "A tool.", "parameters": {"type": "object",
  "properties": {"x": {"type": "string", "description": "A text."}}, "required": ["x"]}}}]})";

bool holds(const std::optional<std::string>& text, std::initializer_list<std::string_view> any) {
  return text && std::ranges::any_of(any, [&](std::string_view part) {
           return text->find(part) != std::string::npos;
         });
}

/// Whether some text starts with the sample call, or has it after a tag.
bool reads_back(const CallFormat& format, std::string_view text) {
  CallParser parser(format, {{.name = "probe_tool"}}, {.parallel = false});
  ChatDelta found;
  parser.push(text, found);
  parser.finish(/*cut_off=*/false, found);
  return parser.called() &&
         Json::parse(found.tool_calls[0].arguments) == Json{{"x", "probe_argument"}};
}

/// For a template that renders no calls, by what it tells the model about them.
const CallFormat* guess_calls(const std::optional<std::string>& offered) {
  if (const CallFormat* format = find_signed(call_formats(), offered.value_or(""))) return format;
  // Functionary, FunctionGemma, and others that have tags of their own.
  if (holds(offered, {"<function=", "tool▁call", "<|tool_call", "<start_function_call>"})) {
    return nullptr;
  }
  const bool is_llama =
      !holds(offered, {"<tool_call>"}) && holds(offered, {"<|python_tag|>", "<|start_header_id|>"});
  return is_llama ? find_call_format("llama3_json") : &hermes_format();
}

const ReasoningFormat* reasoning_in(const Tokenizer& tokenizer) {
  const Json info = Json::parse(tokenizer.info_json(), nullptr, /*allow_exceptions=*/false);
  if (!info.contains("chat_template") || !info["chat_template"].is_string()) return nullptr;
  return find_signed(reasoning_formats(), info["chat_template"].get_ref<const std::string&>());
}

class Prober {
 public:
  explicit Prober(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  TemplateTraits probe() {
    probe_parts("user", [&] { return says("user", "probe_text"); });
    probe_parts("system", [&] { return says("system", "probe_text") + "," + question(); });
    probe_parts("assistant", [&] {
      return fmt::format("{0}, {1}, {0}", question(), says("assistant", "probe_text"));
    });
    traits_.shows_system =
        holds(render(says("system", "probe_text") + "," + question(), ""), {"probe_text"});
    probe_developer();

    // One that refuses the sample gets the client's tools, and can say what is wrong with them.
    const std::optional<std::string> offered = render(question());
    traits_.shows_tools = !offered || holds(offered, {"probe_tool"});
    probe_calls();
    if (!traits_.shows_calls) {
      traits_.calls = guess_calls(offered);
      if (!traits_.calls && !traits_.shows_tools) traits_.calls = &hermes_format();
      traits_.shows_results =
          traits_.shows_tools && probe_parts("tool", [&] {
            return fmt::format("{}, {}, {}", question(), says("assistant", "Wait"),
                               says("tool", "probe_text"));
          });
    }
    traits_.reasoning = reasoning_in(tokenizer_);
    if (traits_.reasoning && traits_.shows_calls) probe_reasoning();
    return traits_;
  }

 private:
  /// Nothing if the template refuses.
  std::optional<std::string> render(std::string_view messages,
                                    std::string_view variables = kTools) const {
    try {
      return tokenizer_.render_chat({.messages_json = fmt::format("[{}]", messages),
                                     .variables_json = std::string(variables)});
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  /// Some templates need tools, and some refuse them.
  std::optional<std::string> render_somehow(std::string_view messages) const {
    std::optional<std::string> text = render(messages, "");
    return text ? text : render(messages);
  }

  /// A message. `more` holds further members, each after a comma.
  std::string says(std::string_view role, std::string_view text, std::string_view more = "") const {
    return traits_.reads_parts(role)
               ? fmt::format(R"({{"role": "{}", "content": [{{"type": "text", "text": "{}"}}]{}}})",
                             role, text, more)
               : fmt::format(R"({{"role": "{}", "content": "{}"{}}})", role, text, more);
  }

  std::string question() const { return says("user", "Hello"); }

  /// Finds the form of content in which the role's text is shown, and returns whether there is one.
  bool probe_parts(const std::string& role, const std::function<std::string()>& messages) {
    for (const bool parts : {false, true}) {
      traits_.parts_by_role[role] = parts;
      const auto text = role == "tool" ? render(messages()) : render_somehow(messages());
      if (holds(text, {"probe_text"})) return true;
    }
    traits_.parts_by_role.erase(role);
    return false;
  }

  /// Many templates print any role's name, or take it for the assistant's. So a template knows the
  /// role only if it tells it from a word that means nothing.
  void probe_developer() {
    if (const auto system = traits_.parts_by_role.find("system");
        system != traits_.parts_by_role.end()) {
      traits_.parts_by_role["developer"] = traits_.parts_by_role["developes"] = system->second;
    }
    const auto known = render_somehow(says("developer", "probe_text") + "," + question());
    std::string unknown = utf8::to_lower(
        render_somehow(says("developes", "probe_text") + "," + question()).value_or(""));
    for (size_t at = 0; (at = unknown.find("developes", at)) != std::string::npos;) {
      unknown.replace(at, 9, "developer");
    }
    traits_.parts_by_role.erase("developes");
    traits_.knows_developer = holds(known, {"probe_text"}) && utf8::to_lower(*known) != unknown;
  }

  std::string call_id() const { return std::string((traits_.short_ids ? 1 : 3) * kShortId, 'a'); }

  std::string sample_call(std::string_view value) const {
    const std::string arguments = traits_.text_arguments
                                      ? fmt::format(R"("{{\"x\": \"{}\"}}")", value)
                                      : fmt::format(R"({{"x": "{}"}})", value);
    return fmt::format(R"({{"id": "{}", "type": "function",
                       "function": {{"name": "probe_tool", "arguments": {}}}}})",
                       call_id(), arguments);
  }

  std::string having_called(std::string_view calls) const {
    return question() + "," + says("assistant", "", fmt::format(R"(, "tool_calls": [{}])", calls));
  }

  /// The format whose parser reads the sample call back from a prompt.
  const CallFormat* calls_in(std::string_view prompt) const {
    std::string_view text = prompt;
    // A call with no tag starts where the text parts from that of a plain answer, white space
    // aside.
    const std::string plain = render(question() + "," + says("assistant", "Wait")).value_or("");
    for (const char c : plain) {
      if (is_space(c)) continue;
      while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
      if (!text.starts_with(c)) break;
      text.remove_prefix(1);
    }
    for (const std::string_view part : {prompt, text}) {
      for (const CallFormat& format : call_formats()) {
        // A list with no tag is too like any other answer in JSON to be assumed.
        if (&format != &bare_format() && reads_back(format, part)) return &format;
      }
    }
    return nullptr;
  }

  /// With the form of calls that the traits now have.
  void try_calls() {
    const std::string call = sample_call("probe_argument");
    const std::string asked = having_called(call);
    const auto answered = [&] {
      return asked + "," +
             says("tool", "probe_text",
                  fmt::format(R"(, "tool_call_id": "{}", "name": "probe_tool")", call_id()));
    };
    traits_.shows_results = probe_parts("tool", answered);
    traits_.calls = nullptr;
    for (const std::optional<std::string>& text : {render(answered()), render(asked)}) {
      if (!holds(text, {"probe_argument"})) continue;
      traits_.shows_calls = true;
      if (!traits_.calls) traits_.calls = calls_in(*text);
    }
    traits_.single_calls =
        !holds(render(having_called(call + "," + sample_call("probe_second"))), {"probe_second"});
  }

  /// Takes the first form of calls that can be read back, or else the first that is shown.
  void probe_calls() {
    const TemplateTraits before = traits_;
    TemplateTraits best = before;
    for (const bool text_arguments : {false, true}) {
      for (const bool short_ids : {false, true}) {
        traits_ = before;
        traits_.text_arguments = text_arguments;
        traits_.short_ids = short_ids;
        try_calls();
        if (traits_.calls) return;
        if (traits_.shows_calls && !best.shows_calls) best = traits_;
      }
    }
    traits_ = best;
  }

  /// Finds how it takes the reasoning that led to a call.
  void probe_reasoning() {
    const auto with = [&](std::string_view members) {
      return render(fmt::format(R"({}, {{"role": "assistant", {}, "tool_calls": [{}]}})",
                                question(), members, sample_call("probe_argument")));
    };
    traits_.thinking_or_text = with(R"("content": "Wait")") &&
                               !with(R"("content": "Wait", "reasoning_content": "probe_thought")");
    if (holds(with(R"("content": "", "reasoning_content": "probe_thought")"), {"probe_thought"})) {
      return;
    }
    traits_.thinking_parts =
        holds(with(R"("content": [{"type": "thinking", "thinking": "probe_thought"}])"),
              {fmt::format("{}probe_thought", traits_.reasoning->open())});
  }

  const Tokenizer& tokenizer_;
  TemplateTraits traits_;
};

}  // namespace

TemplateTraits probe_template(const Tokenizer& tokenizer) { return Prober(tokenizer).probe(); }

}  // namespace lockstep::chat
