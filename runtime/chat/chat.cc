#include <lockstep/chat.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "core/text/control_tokens.h"
#include "runtime/chat/call_parser.h"
#include "runtime/chat/messages.h"
#include "runtime/chat/prompt.h"
#include "runtime/chat/reasoning_parser.h"
#include "runtime/chat/template_traits.h"
#include "runtime/chat/tools.h"
#include "runtime/grammar/grammar.h"

namespace lockstep {
namespace {

using chat::CallSyntax;
using chat::check_value_count;
using chat::Tools;
using Start = ReasoningStart;

/// Null for an empty name.
const CallSyntax* syntax_named(const std::string& name) {
  if (const CallSyntax* syntax = chat::find_syntax(name); syntax || name.empty()) return syntax;
  reject_field("tool_call_parser",
               "--tool-call-parser is {}, but must be hermes or llama3_json, or be left to the "
               "chat template",
               describe(name));
}

/// Where an answer starts if the prompt does not say.
Start start_named(const std::string& name) {
  if (name == "qwen3") return Start::undecided;
  if (name == "deepseek_r1") return Start::thinking;
  if (name.empty()) return Start::answering;
  reject_field("reasoning_parser", "--reasoning-parser is {}, but must be qwen3 or deepseek_r1",
               describe(name));
}

/// Where the answer starts, if the template or an unfinished last message has settled that.
std::optional<Start> start_after(std::string_view prompt, const Chat& chat, std::string_view last) {
  prompt = prompt.substr(0, prompt.find_last_not_of(" \n") + 1);
  if (prompt.ends_with(chat::kThink)) return Start::thinking;
  if (prompt.ends_with(chat::kThinkEnd)) return Start::answering;
  if (!chat.continue_final_message || last.empty()) return std::nullopt;
  const size_t open = last.rfind(chat::kThink);
  const bool is_open =
      open != std::string::npos && last.find(chat::kThinkEnd, open) == std::string::npos;
  return is_open ? Start::thinking : Start::answering;
}

bool stops_at_end_of_reasoning(const SamplingParams& sampling) {
  return std::ranges::any_of(sampling.stop, [](const std::string& stop) {
    return stop.find(chat::kThinkEnd) != std::string::npos;
  });
}

Json read_variables(const std::string& json, const std::string& field) {
  if (json.empty()) return Json::object();
  Json variables = parse_json_field(json, field);
  if (!variables.is_object()) reject_type(field, variables, "an object");
  return variables;
}

Json default_variables(const ChatParsers& parsers) {
  return read_variables(parsers.default_chat_template_kwargs, "--default-chat-template-kwargs");
}

Json with_defaults(Json variables, const Json& defaults) {
  for (const auto& [name, value] : defaults.items()) {
    if (variables[name].is_null()) variables[name] = value;
  }
  return variables;
}

/// Sets the constraint that the tools call for, and returns the parser of what the model may then
/// write. `native` is what it writes when left to itself.
chat::CallParser constrain(const Tools& tools, const CallSyntax& native, StructuredOutputs& form) {
  if (tools.choice() == Tools::Choice::required) {
    form = {.json = tools.calls_schema(native)};
    return {chat::kOnlyCalls, tools.names(), tools.parallel()};
  }
  if (!constrains(form)) {
    if (std::string schema = tools.opened_call_schema(native); !schema.empty()) {
      form = {.json = std::move(schema), .calls = std::string(native.name)};
    }
    return {native, tools.names(), tools.parallel()};
  }
  if (form.json.empty() && !form.json_object) {
    reject_field("tool_choice",
                 "a regex or a choice leaves the model no way to call tools; set tool_choice to "
                 "\"none\", or use a JSON schema");
  }
  check_value_count(form.json, "structured_outputs");
  const Json answer = form.json_object ? Json{{"type", "object"}}
                                       : parse_json_field(form.json, "structured_outputs");
  form = {.json = tools.call_or_answer_schema(native, answer)};
  return {chat::kCallOrJson, tools.names(), /*parallel=*/false};
}

}  // namespace

void ChatParsers::check() const {
  syntax_named(tool_call_parser);
  start_named(reasoning_parser);
  default_variables(*this);
}

struct ChatParser::State {
  chat::ReasoningParser reasoning;
  std::optional<chat::CallParser> calls;
  std::optional<chat::CallsInReasoning> early_calls;  ///< Until the reasoning is over.
};

ChatParser::ChatParser() : state_(std::make_unique<State>()) {}
ChatParser::ChatParser(const ChatParser& other) : state_(std::make_unique<State>(*other.state_)) {}
ChatParser::~ChatParser() = default;

ChatParser& ChatParser::operator=(const ChatParser& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

ChatDelta ChatParser::push(std::string_view text, FinishReason reason) {
  const bool last = reason != FinishReason::none;
  ChatDelta delta;
  std::string answer = state_->reasoning.push(text, last, delta.reasoning);
  if (std::optional<chat::CallsInReasoning>& early = state_->early_calls) {
    delta.reasoning = early->push(delta.reasoning);
    if (reason == FinishReason::stop && !state_->reasoning.is_past()) {
      state_->calls = early->finish(delta);
      early.reset();
      return delta;
    }
    if (last || state_->reasoning.is_past()) {
      delta.reasoning += early->held();
      early.reset();
    }
  }
  if (!state_->calls) {
    delta.content = std::move(answer);
    return delta;
  }
  state_->calls->push(answer, delta);
  if (last) state_->calls->finish(/*cut_off=*/reason != FinishReason::stop, delta);
  return delta;
}

bool ChatParser::called() const { return state_->calls && state_->calls->called(); }

struct ChatFormat::State {
  std::shared_ptr<const Tokenizer> tokenizer;
  chat::TemplateTraits traits;
  Start usual_start;
  const text::ControlTokens* controls;  ///< Null if a chat may spell them.
  Json default_variables;

  /// Keeps a tag in the text, should it be a special token.
  void show(std::string_view tag, SamplingParams& sampling) const {
    const std::vector<TokenId> tokens = tokenizer->encode(tag, /*add_special_tokens=*/false);
    for (const TokenId token : tokens) {
      if (tokenizer->token_bytes(token) == tag) sampling.shown_tokens.push_back(token);
    }
  }
};

ChatFormat::ChatFormat(std::shared_ptr<const Tokenizer> tokenizer, const ChatParsers& parsers) {
  const CallSyntax* syntax = syntax_named(parsers.tool_call_parser);
  const Start start = start_named(parsers.reasoning_parser);
  if (!tokenizer) reject("a chat needs the tokenizer; leave out --skip-tokenizer-init");
  chat::TemplateTraits traits = chat::probe_template(*tokenizer);
  if (syntax) traits.syntax = syntax;
  const text::ControlTokens* controls =
      parsers.trust_special_tokens ? nullptr : text::control_tokens_of(*tokenizer);
  state_ = std::make_shared<const State>(
      State{std::move(tokenizer), std::move(traits), start, controls, default_variables(parsers)});
}

PreparedChat ChatFormat::prepare(const ChatRequest& request, SamplingParams sampling) const {
  const State& model = *state_;
  check_value_count(request.chat.messages_json, "messages");
  check_value_count(request.chat.variables_json, "chat_template_kwargs");
  check_value_count(request.tools_json, "tools");
  check_value_count(request.tool_choice, "tool_choice");
  const Tools tools(request);
  chat::Conversation conversation{
      .messages = chat::read_messages(request.chat.messages_json, model.traits),
      .tools = tools.given(),
      .variables =
          with_defaults(read_variables(request.chat.variables_json, "chat_template_kwargs"),
                        model.default_variables)};
  const std::string last_text = chat::text_of(conversation.messages.back());
  chat::Prompt prompt = chat::write_prompt({.tokenizer = *model.tokenizer,
                                            .traits = model.traits,
                                            .controls = model.controls,
                                            .request = request,
                                            .tools = tools},
                                           std::move(conversation));

  PreparedChat prepared;
  ChatParser::State& parser = *prepared.parser.state_;
  StructuredOutputs& form = sampling.structured_outputs;
  const bool is_free = tools.choice() != Tools::Choice::required && !constrains(form);
  if (tools.choice() != Tools::Choice::none) {
    if (is_free && !model.traits.syntax) {
      reject_field("tool_choice",
                   "this model's chat template writes calls in a form that cannot be parsed; set "
                   "tool_choice to \"required\" or a function, or use --tool-call-parser or "
                   "--chat-template");
    }
    const CallSyntax& syntax = model.traits.written_syntax();
    parser.calls = constrain(tools, syntax, form);
    if (is_free) {
      for (const auto tag : {syntax.open, syntax.close}) model.show(tag, sampling);
    }
  }

  if (model.usual_start != Start::answering) {
    const std::optional<Start> settled = start_after(prompt.text, request.chat, last_text);
    Start start = settled.value_or(model.usual_start);
    // The constraint waits for the end of the reasoning, so there must be some, or surely none.
    if (!is_free && !settled) {
      start = model.traits.knows_thinking ? Start::thinking : Start::answering;
    }
    if (constrains(form) && start == Start::thinking) form.after = chat::kThinkEnd;
    if (start != Start::answering) {
      for (const auto tag : {chat::kThink, chat::kThinkEnd}) model.show(tag, sampling);
      if (is_free && parser.calls) parser.early_calls.emplace(*parser.calls);
    }
    // A line break that a regex or a choice asks for is part of the answer.
    parser.reasoning = chat::ReasoningParser(start, !form.regex.empty() || !form.choice.empty());
    if (!stops_at_end_of_reasoning(sampling)) sampling.reasoning_start = start;
  }
  prepared.request.prompt = std::move(prompt.tokens);
  prepared.request.sampling = std::move(sampling);
  return prepared;
}

}  // namespace lockstep
