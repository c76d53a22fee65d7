#include "runtime/chat/call_parser.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "core/json.h"

namespace lockstep::chat {
namespace {

/// Null if the text is not JSON.
Json try_parse(std::string_view text) {
  try {
    return parse_json(text, "a call");
  } catch (const Error&) {
    return nullptr;
  }
}

std::string new_call_id() {
  std::random_device random;
  return fmt::format("call_{:08x}{:08x}{:08x}", random(), random(), random());
}

}  // namespace

CallParser::CallParser(const CallSyntax& syntax, std::set<std::string> names, bool parallel)
    : syntax_(syntax),
      names_(std::make_shared<const std::set<std::string>>(std::move(names))),
      parallel_(parallel) {}

void CallParser::push(std::string_view text, ChatDelta& out) {
  for (const char c : text) {
    if (take(c, out)) continue;
    release(out);
    if (!take(c, out)) out.content += c;
  }
}

void CallParser::finish(bool cut_off, ChatDelta& out) {
  // Under a constraint, what is held is the start of a call that has no arguments yet.
  if (syntax_.constrained) return;
  // Models do end without the closing tag, and clients do make it a stop string.
  if (state_ == State::closing && matched_ == 0 && !cut_off) {
    emit(std::move(call_), out);
    end_call();
  }
  const bool trails_a_call = state_ == State::text && matched_ == 0 && at_edge_ && calls_ > 0;
  if (!trails_a_call) release(out);
}

bool CallParser::take(char c, ChatDelta& out) {
  if (state_ == State::object) return take_object(c, out);
  if (state_ == State::closing) return take_closing(c, out);
  if (state_ == State::text) {
    if (!take_text(c)) return false;
  } else if (c == '{') {
    begin_object();
  } else if (!is_space(c)) {
    return false;
  }
  held_ += c;
  return true;
}

bool CallParser::take_text(char c) {
  const bool may_call = parallel_ || calls_ == 0;
  if (may_call && !syntax_.open.empty() && c == syntax_.open[matched_]) {
    if (++matched_ == syntax_.open.size()) state_ = State::opened;
    return true;
  }
  if (matched_ > 0 || !at_edge_) return false;
  if (may_call && syntax_.bare && c == '{') {
    begin_object();
    return true;
  }
  const std::string_view separators = calls_ == 0 ? syntax_.before : syntax_.after;
  return is_space(c) || separators.find(c) != std::string_view::npos;
}

bool CallParser::take_object(char c, ChatDelta& out) {
  using Step = CallScanner::Step;
  const Step step = scanner_.push(c);
  if (step == Step::no_call) return false;
  if (step == Step::argument && syntax_.constrained && scanner_.arguments()->size() == 1) {
    if (std::optional<std::string> name = known_name()) {
      emit({.name = std::move(*name)}, out);
      held_.clear();
      streaming_ = true;
    }
  }
  if (streaming_) {
    if (step == Step::argument) {
      if (out.tool_calls.empty()) out.tool_calls.push_back({.index = calls_ - 1});
      out.tool_calls.back().arguments += c;
    }
    if (step == Step::end) end_call();
    return true;
  }

  held_ += c;
  if (step != Step::end) return true;
  if (!read_call()) {
    release(out);
  } else if (syntax_.close.empty()) {
    emit(std::move(call_), out);
    end_call();
  } else {
    state_ = State::closing;
  }
  return true;
}

bool CallParser::take_closing(char c, ChatDelta& out) {
  if (c == syntax_.close[matched_]) {
    ++matched_;
  } else if (matched_ > 0 || !is_space(c)) {
    return false;
  }
  held_ += c;
  if (matched_ == syntax_.close.size()) {
    emit(std::move(call_), out);
    end_call();
  }
  return true;
}

void CallParser::begin_object() {
  state_ = State::object;
  matched_ = 0;
  scanner_ = {};
}

std::optional<std::string> CallParser::known_name() const {
  const Json name = scanner_.name() ? try_parse(*scanner_.name()) : Json();
  if (!name.is_string() || !names_->contains(name.get<std::string>())) return std::nullopt;
  return name.get<std::string>();
}

bool CallParser::read_call() {
  std::optional<std::string> name = known_name();
  if (!name) return false;
  const Json object = try_parse(scanner_.text());
  // Without tags, a name alone is too little to go on.
  if (object.is_null() || (!scanner_.arguments() && syntax_.bare)) return false;
  // The model's own spelling keeps numbers that no double holds.
  std::string arguments = scanner_.arguments().value_or("{}");
  if (arguments.starts_with('"')) {  // Some write them as OpenAI sends them: JSON in a string.
    arguments = try_parse(arguments).get<std::string>();
    if (!try_parse(arguments).is_object()) return false;
  } else if (!arguments.starts_with('{')) {
    return false;
  }
  call_ = {.name = std::move(*name), .arguments = std::move(arguments)};
  return true;
}

void CallParser::emit(ToolCall call, ChatDelta& out) {
  call.index = calls_++;
  call.id = new_call_id();
  out.tool_calls.push_back(std::move(call));
}

void CallParser::end_call() {
  held_.clear();
  state_ = State::text;
  matched_ = 0;
  at_edge_ = true;
  streaming_ = false;
}

void CallParser::release(ChatDelta& out) {
  out.content += held_;
  end_call();
  at_edge_ = false;
}

std::string CallsInReasoning::push(std::string_view text) {
  std::string settled;
  for (const char c : text) {
    held_ += c;
    parser_.push({&c, 1}, found_);
    if (!found_.tool_calls.empty()) continue;
    held_.erase(0, found_.content.size());
    settled += std::exchange(found_.content, {});
  }
  return settled;
}

const CallParser& CallsInReasoning::finish(ChatDelta& out) {
  parser_.finish(/*cut_off=*/false, found_);
  out.reasoning += found_.content;
  out.tool_calls = std::move(found_.tool_calls);
  return parser_;
}

}  // namespace lockstep::chat
