#include <lockstep/chat.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "core/text/control_tokens.h"
#include "runtime/chat/answer_parser.h"
#include "runtime/chat/messages.h"
#include "runtime/chat/prompt.h"
#include "runtime/chat/template_traits.h"
#include "runtime/chat/tools.h"
#include "runtime/grammar/grammar.h"

namespace lockstep {
namespace {

using chat::CallFormat;
using chat::check_value_count;
using chat::ReasoningFormat;
using chat::Tools;
using EarlyCall = chat::AnswerParser::EarlyCall;
using Place = ReasoningFormat::Place;
using Start = ReasoningStart;

constexpr std::string_view kNoReasoning = "none";

/// Null for an empty name.
const CallFormat* calls_named(const std::string& name) {
  if (const auto* format = chat::find_call_format(name); format || name.empty()) return format;
  reject_field("tool_call_parser",
               "--tool-call-parser is {}, but must be left to the chat template, or be one of {}",
               describe(name), names_of(chat::call_formats()));
}

/// Null for an empty name, or for none.
const ReasoningFormat* reasoning_named(const std::string& name) {
  const ReasoningFormat* format = chat::find_reasoning_format(name);
  if (format || name.empty() || name == kNoReasoning) return format;
  reject_field(
      "reasoning_parser",
      "--reasoning-parser is {}, but must be left to the chat template, or be one of {}, {}",
      describe(name), names_of(chat::reasoning_formats()), kNoReasoning);
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, text.find_last_not_of(" \n") + 1);
}

/// Where the answer starts, if the template or an unfinished last message has settled that.
std::optional<Start> start_after(const ReasoningFormat& format, std::string_view prompt,
                                 const Chat& chat, std::string_view last) {
  const bool goes_on = chat.continue_final_message && !last.empty();
  // Where the last message's last marker is, and whether it opens the reasoning.
  std::optional<std::pair<size_t, bool>> latest;
  for (const ReasoningFormat::Move& move : format.moves) {
    const bool opens = move.to == Place::reasoning;
    if (!opens && move.from != Place::reasoning) continue;
    if (without_trailing_space(prompt).ends_with(without_trailing_space(move.marker))) {
      return opens ? Start::thinking : Start::answering;
    }
    if (const size_t at = goes_on ? last.rfind(move.marker) : last.npos; at != last.npos) {
      latest = std::max(latest, std::optional(std::pair(at, opens)));
    }
  }
  if (!goes_on) return std::nullopt;
  return latest && latest->second ? Start::thinking : Start::answering;
}

bool stops_at(std::string_view marker, const SamplingParams& sampling) {
  return std::ranges::any_of(
      sampling.stop, [&](const std::string& stop) { return stop.find(marker) != stop.npos; });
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

int count_calls(const Json& messages) {
  size_t count = 0;
  for (const Json& message : messages) {
    if (message.contains("tool_calls")) count += message["tool_calls"].size();
  }
  return static_cast<int>(count);
}

/// Sets the constraint that the tools call for, and returns how to parse what the model may then
/// write.
chat::CallParser::Settings constrain(const Tools& tools, const CallFormat& format,
                                     StructuredOutputs& form) {
  const auto of_calls = [&](std::string schema, CallUse use) {
    form = {.json = std::move(schema), .calls = std::string(format.names[0]), .call_use = use};
  };
  if (tools.choice() == Tools::Choice::required) {
    of_calls(tools.call_schema(format), tools.parallel() ? CallUse::one_or_more : CallUse::one);
    return {.parallel = tools.parallel(), .constrained = true};
  }
  if (!constrains(form)) {
    if (std::string schema = tools.opened_call_schema(format); !schema.empty()) {
      of_calls(std::move(schema), CallUse::among_text);
    }
    return {.parallel = tools.parallel()};
  }
  if (form.json.empty() && !form.json_object) {
    reject_field(
        "tool_choice",
        "a regex, choice or grammar leaves the model no way to call tools; set tool_choice to "
        "\"none\", or use a JSON schema");
  }
  check_value_count(form.json, "structured_outputs");
  const Json answer = form.json_object ? Json{{"type", "object"}}
                                       : parse_json_field(form.json, "structured_outputs");
  of_calls(tools.call_or_answer_schema(format, answer), CallUse::one_or_answer);
  return {.parallel = false, .only_at_start = true};
}

void append(std::vector<TokenId>& tokens, const std::vector<TokenId>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

/// What is known of one model's chats.
struct Model {
  Model(std::shared_ptr<const Tokenizer> given, const ChatParsers& parsers)
      : tokenizer(std::move(given)),
        traits(chat::probe_template(*tokenizer)),
        controls(parsers.trust_special_tokens ? nullptr : text::control_tokens_of(*tokenizer)),
        variables(default_variables(parsers)) {
    if (!parsers.tool_call_parser.empty()) traits.calls = calls_named(parsers.tool_call_parser);
    calls = traits.calls ? traits.calls : &chat::bare_format();
    // A model that was never taught calls repeats one with tags without end, but does close a list.
    const bool is_untaught = calls == &chat::hermes_format() && !traits.shows_tools &&
                             !traits.shows_calls && parsers.tool_call_parser.empty();
    required_calls = is_untaught ? &chat::bare_format() : calls;
    call_tokens = chat::special_tokens_in(calls->markers(), *tokenizer);
    if (!calls->stop.empty() && is_token(calls->stop)) stop_tokens = encode(calls->stop);

    reasoning = !parsers.reasoning_parser.empty() ? reasoning_named(parsers.reasoning_parser)
                : calls->reasoning.empty()        ? traits.reasoning
                                                  : chat::find_reasoning_format(calls->reasoning);
    if (!reasoning) return;
    reasoning_tokens = chat::special_tokens_in(reasoning->markers(), *tokenizer);
    can_reason = traits.reasoning != nullptr || is_token(reasoning->close());
  }

  std::vector<TokenId> encode(std::string_view text) const {
    return tokenizer->encode(text, /*add_special_tokens=*/false);
  }
  bool is_token(std::string_view text) const {
    const std::vector<TokenId> tokens = encode(text);
    return tokens.size() == 1 && tokenizer->token_bytes(tokens[0]) == text;
  }

  /// Each sets in `sampling` what its parser needs of the engine.
  chat::CallParser expect_calls(const Tools& tools, int earlier, SamplingParams& sampling) const;
  chat::ReasoningParser expect_reasoning(std::optional<Start> settled,
                                         SamplingParams& sampling) const;

  std::shared_ptr<const Tokenizer> tokenizer;
  chat::TemplateTraits traits;
  const text::ControlTokens* controls;  ///< Null if a chat may spell them.
  Json variables;                       ///< The template's, where a request gives none.
  const CallFormat* calls = nullptr;
  const CallFormat* required_calls = nullptr;
  const ReasoningFormat* reasoning = nullptr;
  bool can_reason = false;
  std::vector<TokenId> call_tokens;
  std::vector<TokenId> stop_tokens;
  std::vector<TokenId> reasoning_tokens;
};

chat::CallParser Model::expect_calls(const Tools& tools, int earlier,
                                     SamplingParams& sampling) const {
  StructuredOutputs& form = sampling.structured_outputs;
  const bool is_free = tools.choice() != Tools::Choice::required && !constrains(form);
  if (is_free && !traits.calls) {
    reject_field("tool_choice",
                 "this model's chat template writes calls in a form that cannot be parsed; set "
                 "tool_choice to \"required\" or a function, or use --tool-call-parser or "
                 "--chat-template");
  }
  const CallFormat& format = tools.choice() == Tools::Choice::required ? *required_calls : *calls;
  chat::CallParser::Settings settings = constrain(tools, format, form);
  settings.earlier_calls = earlier;
  sampling.tool_call_parser = format.names[0];
  append(sampling.shown_tokens, call_tokens);
  if (!sampling.ignore_eos) append(sampling.stop_token_ids, stop_tokens);
  // Clients stop at a call's closing tag, which is no reason to cut short a call that must be made.
  if (!is_free) {
    for (const std::string_view marker : calls->markers()) {
      if (marker.starts_with('<')) std::erase(sampling.stop, marker);
    }
  }
  return {format, tools.callables(format), settings};
}

chat::ReasoningParser Model::expect_reasoning(std::optional<Start> settled,
                                              SamplingParams& sampling) const {
  StructuredOutputs& form = sampling.structured_outputs;
  Start start = settled.value_or(reasoning->usual_start);
  // A constraint must not wait for a marker that the model has never seen.
  const bool is_free =
      form.calls.empty() ? !constrains(form) : form.call_use == CallUse::among_text;
  if (!is_free && !settled && !can_reason) start = Start::answering;
  if (start != Start::answering && constrains(form) && form.after.empty()) {
    form.reasoning = reasoning->names[0];
    form.reasoning_start = start;
  }
  if (start != Start::answering || reasoning->framed) {
    append(sampling.shown_tokens, reasoning_tokens);
  }
  sampling.reasoning_parser = reasoning->names[0];
  if (!stops_at(reasoning->close(), sampling)) sampling.reasoning_start = start;
  // A line break that a regex, a choice or a grammar asks for is part of the answer.
  return {*reasoning, start, constrains(form) && form.json.empty() && !form.json_object};
}

}  // namespace

void ChatParsers::check() const {
  calls_named(tool_call_parser);
  reasoning_named(reasoning_parser);
  default_variables(*this);
}

struct ChatParser::State {
  chat::AnswerParser parser;
};

ChatParser::ChatParser() : state_(std::make_unique<State>()) {}
ChatParser::ChatParser(const ChatParser& other) : state_(std::make_unique<State>(*other.state_)) {}
ChatParser::~ChatParser() = default;

ChatParser& ChatParser::operator=(const ChatParser& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

ChatDelta ChatParser::push(std::string_view text, FinishReason reason) {
  return state_->parser.push(text, reason);
}

bool ChatParser::called() const { return state_->parser.called(); }

struct ChatFormat::State : Model {
  using Model::Model;
};

ChatFormat::ChatFormat(std::shared_ptr<const Tokenizer> tokenizer, const ChatParsers& parsers) {
  parsers.check();
  if (!tokenizer) reject("a chat needs the tokenizer; leave out --skip-tokenizer-init");
  state_ = std::make_shared<const State>(std::move(tokenizer), parsers);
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
      .variables = with_defaults(
          read_variables(request.chat.variables_json, "chat_template_kwargs"), model.variables)};
  const std::string last_text = chat::text_of(conversation.messages.back());
  const int earlier_calls = count_calls(conversation.messages);
  chat::Prompt prompt = chat::write_prompt({.tokenizer = *model.tokenizer,
                                            .traits = model.traits,
                                            .controls = model.controls,
                                            .request = request,
                                            .tools = tools},
                                           std::move(conversation));

  const bool is_free =
      tools.choice() != Tools::Choice::required && !constrains(sampling.structured_outputs);
  std::optional<chat::CallParser> calls;
  if (tools.choice() != Tools::Choice::none) {
    calls = model.expect_calls(tools, earlier_calls, sampling);
  }
  chat::ReasoningParser reasoning;
  EarlyCall early_call = EarlyCall::is_reasoning;
  if (model.reasoning) {
    reasoning = model.expect_reasoning(
        start_after(*model.reasoning, prompt.text, request.chat, last_text), sampling);
    if (is_free && !model.reasoning->framed) early_call = EarlyCall::counts_if_unclosed;
    if (model.calls->ends_reasoning) early_call = EarlyCall::ends_reasoning;
  }

  PreparedChat prepared;
  prepared.parser.state_->parser = {std::move(reasoning), std::move(calls), early_call};
  prepared.request.prompt = std::move(prompt.tokens);
  prepared.request.sampling = std::move(sampling);
  return prepared;
}

}  // namespace lockstep
