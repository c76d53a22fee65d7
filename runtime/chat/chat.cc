#include <lockstep/chat.h>

#include <optional>
#include <utility>

#include "core/fail.h"
#include "core/fields.h"
#include "runtime/chat/call_parser.h"
#include "runtime/chat/messages.h"
#include "runtime/chat/reasoning_parser.h"
#include "runtime/chat/template_traits.h"
#include "runtime/chat/tools.h"
#include "runtime/grammar/grammar.h"

namespace lockstep {
namespace {

using chat::CallSyntax;
using chat::Tools;
using Start = chat::ReasoningParser::Start;

/// Null for an empty name.
const CallSyntax* syntax_named(const std::string& name) {
  if (name == "hermes") return &chat::kHermes;
  if (name == "llama3_json" || name == "llama4_json") return &chat::kLlama3;
  if (name.empty()) return nullptr;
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
std::optional<Start> start_after(std::string_view prompt, const Chat& chat, const Json& messages) {
  prompt = prompt.substr(0, prompt.find_last_not_of(" \n") + 1);
  if (prompt.ends_with(chat::kThink)) return Start::thinking;
  if (prompt.ends_with(chat::kThinkEnd)) return Start::answering;
  const auto& last = messages.back()["content"].get_ref<const std::string&>();
  if (!chat.continue_final_message || last.empty()) return std::nullopt;
  const size_t open = last.rfind(chat::kThink);
  const bool is_open =
      open != std::string::npos && last.find(chat::kThinkEnd, open) == std::string::npos;
  return is_open ? Start::thinking : Start::answering;
}

/// A value takes hundreds of bytes on its way through a template, and as few as two of the text, so
/// they are counted before any is made. Each but the first follows a comma or an opening bracket.
void check_value_count(std::string_view json, const std::string& field) {
  constexpr size_t kMaxValues = 500'000;
  size_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (!in_string && (c == ',' || c == '[' || c == '{') && ++values > kMaxValues) {
      reject_field(field, "{} has more than {} JSON values, which is the limit; shorten it", field,
                   kMaxValues);
    }
  }
}

std::string with_tools(const std::string& variables_json, const Json& tools) {
  Json variables = Json::object();
  if (!variables_json.empty()) variables = parse_json_field(variables_json, "chat_template_kwargs");
  if (!variables.is_object()) reject_type("chat_template_kwargs", variables, "an object");
  variables["tools"] = tools;
  return to_text(variables);
}

/// Sets the constraint that the tools call for, and returns the parser of what the model may then
/// write. `native` is what it writes when left to itself.
chat::CallParser constrain(const Tools& tools, const CallSyntax& native, StructuredOutputs& form) {
  if (tools.choice() == Tools::Choice::required) {
    form = {.json = tools.calls_schema(native)};
    return {chat::kOnlyCalls, tools.names(), tools.parallel()};
  }
  if (!constrains(form)) return {native, tools.names(), tools.parallel()};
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
}

struct ChatParser::State {
  chat::ReasoningParser reasoning;
  std::optional<chat::CallParser> calls;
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

  const CallSyntax& syntax() const { return traits.syntax ? *traits.syntax : chat::kHermes; }

  std::string render(Chat chat, Json& messages, const Tools& tools) const {
    if (!traits.shows_tools && tools.choice() != Tools::Choice::none) {
      chat::add_instructions(messages, tools.instructions(syntax()), traits);
    } else if (!tools.given().empty()) {
      chat.variables_json = with_tools(chat.variables_json, tools.given());
    }
    chat.messages_json = to_text(messages);
    check_value_count(chat.messages_json, "messages");  // Arguments in strings have been opened.
    try {
      return tokenizer->render_chat(chat);
    } catch (const Error& error) {
      if (!error.param().empty()) throw;
      throw Error(error.code(), error.what(), "messages");
    }
  }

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
  state_ = std::make_shared<const State>(State{std::move(tokenizer), traits, start});
}

PreparedChat ChatFormat::prepare(const ChatRequest& request, SamplingParams sampling) const {
  const State& model = *state_;
  check_value_count(request.chat.messages_json, "messages");
  check_value_count(request.chat.variables_json, "chat_template_kwargs");
  check_value_count(request.tools_json, "tools");
  const Tools tools(request);
  Json messages = chat::read_messages(request.chat.messages_json, model.traits, model.syntax());
  const std::string prompt = model.render(request.chat, messages, tools);

  PreparedChat prepared;
  StructuredOutputs& form = sampling.structured_outputs;
  if (tools.choice() != Tools::Choice::none) {
    const bool is_free = tools.choice() == Tools::Choice::automatic && !constrains(form);
    if (is_free && !model.traits.syntax && model.traits.shows_tools) {
      reject_field("tool_choice",
                   "this model's chat template writes calls in a form that cannot be parsed; set "
                   "tool_choice to \"required\" or a function, or use --chat-template");
    }
    prepared.parser.state_->calls = constrain(tools, model.syntax(), form);
    if (is_free) {
      for (const auto tag : {model.syntax().open, model.syntax().close}) model.show(tag, sampling);
    }
  }

  if (model.usual_start != Start::answering) {
    const std::optional<Start> settled = start_after(prompt, request.chat, messages);
    Start start = settled.value_or(model.usual_start);
    // The constraint waits for the end of the reasoning, so there must be some, or surely none.
    if (constrains(form) && !settled) {
      start = model.traits.knows_thinking ? Start::thinking : Start::answering;
    }
    if (constrains(form) && start == Start::thinking) form.after = chat::kThinkEnd;
    if (start != Start::answering) {
      for (const auto tag : {chat::kThink, chat::kThinkEnd}) model.show(tag, sampling);
    }
    prepared.parser.state_->reasoning = chat::ReasoningParser(start);
  }
  prepared.request.prompt = model.tokenizer->encode(prompt, request.add_special_tokens);
  prepared.request.sampling = std::move(sampling);
  return prepared;
}

}  // namespace lockstep
