#include "runtime/chat/call_parser.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "runtime/chat/call_ids.h"

namespace lockstep::chat {
namespace {

using Kind = Part::Kind;
using Step = JsonScanner::Step;

bool is_in_word(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-';
}

}  // namespace

CallParser::CallParser(const CallFormat& format, std::vector<Callable> tools,
                       const Settings& settings)
    : format_(&format), settings_(settings) {
  std::ranges::sort(tools, {}, &Callable::name);
  tools_ = std::make_shared<const std::vector<Callable>>(std::move(tools));
}

CallParser CallParser::anywhere() const {
  CallParser copy = *this;
  copy.settings_.only_at_start = false;
  return copy;
}

int CallParser::tool_from(std::string_view name) const {
  const auto found = std::ranges::partition_point(
      *tools_, [&](const Callable& tool) { return std::string_view(tool.name) < name; });
  return static_cast<int>(found - tools_->begin());
}

void CallParser::push(std::string_view text, ChatDelta& out) {
  for (const char c : text) take(c, out);
}

void CallParser::finish(bool cut_off, ChatDelta& out) {
  // Models do end without the closing tag, and clients do make it a stop string.
  const auto last_tag = std::ranges::find_if(cursors_, [&](const Cursor& at) {
    const Graph::Step& step = step_at(at.step);
    return at.tool >= 0 && at.offset == 0 && step.kind == Kind::text &&
           step_at(step.next[0]).kind == Kind::done;
  });
  if (!cut_off && last_tag != cursors_.end()) {
    move_to(step_at(last_tag->step).next[0], last_tag->tool, out);
  }
  const std::string held = std::exchange(held_, {});
  if (settings_.constrained) return;
  const bool only_separators = held.find_first_not_of(" \t\r\n;,") == std::string::npos;
  if (!has_opened_ || (may_end_ && !only_separators)) put_text(held, out);
  if (calls_ == 0) out.content += std::exchange(blank_, {});
}

void CallParser::take(char c, ChatDelta& out) {
  if (in_slot_ && take_in_slot(c, out)) return;
  if (cursors_.empty() && held_.empty()) {
    begin(c);
    if (cursors_.empty()) return put_text({&c, 1}, out);
  }
  if (advance(c, out)) return;
  give_up(out);
  take(c, out);
}

void CallParser::begin(char c) {
  has_opened_ = may_end_ = false;
  if (!may_call() || (settings_.only_at_start && !at_edge_)) return;
  const auto opens = [&](std::string_view opener) {
    return opener[0] == c && (at_edge_ || !is_bare(opener));
  };
  if (std::ranges::any_of(format_->graph.openers, opens)) reach(format_->graph.start, -1, cursors_);
}

bool CallParser::advance(char c, ChatDelta& out) {
  std::vector<Cursor> next;
  for (const Cursor at : cursors_) {
    const Graph::Step& step = step_at(at.step);
    if (step.kind == Kind::text && c == step.text[at.offset]) {
      if (at.offset + 1 < step.text.size()) {
        next.push_back({at.step, at.tool, at.offset + 1});
      } else {
        reach(step.next[0], at.tool, next);
      }
    } else if (step.kind == Kind::gap ? is_space(c) : step.kind == Kind::word && is_in_word(c)) {
      reach(at.step, at.tool, next);
    } else if (step.kind == Kind::name && may_call()) {
      const std::string start = (at.offset ? (*tools_)[at.tool].name.substr(0, at.offset) : "") + c;
      const int tool = tool_from(start);
      if (tool == std::ssize(*tools_) || !(*tools_)[tool].name.starts_with(start)) continue;
      next.push_back({at.step, tool, start.size()});
      if ((*tools_)[tool].name == start) reach(step.next[0], tool, next);
    } else if (c == '{' && step.kind == Kind::object && may_call()) {
      cursors_ = {at};
      in_slot_ = true;
      object_ = {};
      held_ += c;
      return true;
    } else if (c == '{' && step.kind == Kind::arguments) {
      cursors_ = {at};
      in_slot_ = true;
      json_ = JsonScanner(format_->quote);
      open_call(at.tool, out);
      return take_in_arguments(c, out);
    }
  }
  if (next.empty()) return false;
  held_ += c;
  cursors_ = std::move(next);
  arrive(out);
  return true;
}

void CallParser::reach(int step, int tool, std::vector<Cursor>& cursors) const {
  std::vector<int> steps;
  format_->graph.reach(step, steps);
  for (const int each : steps) {
    const Cursor cursor{each, tool};
    if (std::ranges::count(cursors, cursor) == 0) cursors.push_back(cursor);
  }
}

void CallParser::move_to(int step, int tool, ChatDelta& out) {
  in_slot_ = false;
  cursors_.clear();
  reach(step, tool, cursors_);
  arrive(out);
}

void CallParser::arrive(ChatDelta& out) {
  for (const Cursor at : cursors_) {
    const Graph::Step& step = step_at(at.step);
    if (step.kind == Kind::end) {
      held_.clear();
      may_end_ = true;
    }
    if (step.kind != Kind::key && step.kind != Kind::done && !is_value(step.kind)) continue;
    if (at.tool >= 0 && !is_open_) {
      open_call(at.tool, out);
      add_arguments("{", out);
    }
    if (at.tool >= 0) held_.clear();
    if (step.kind == Kind::done) {
      if (is_open_) add_arguments("}", out);
      close_call();
      return move_to(step.next[0], -1, out);
    }
    const unsigned string = ParameterTypes::string;
    const unsigned types = step.kind == Kind::value          ? (*tools_)[at.tool].types.of(key_)
                           : step.kind == Kind::string_value ? string
                                                             : ParameterTypes::any & ~string;
    value_ = ValueReader(types, format_->values, /*on_lines=*/!step.text.empty());
    key_.clear();
    slot_end_ = MarkerFinder(step_at(step.next[0]).text);
    cursors_ = {at};
    in_slot_ = true;
    return;
  }
}

void CallParser::give_up(ChatDelta& out) {
  // The marker that was under way may be the start of another. None is long, so this stays linear.
  size_t again = 0;
  for (const Cursor& at : cursors_) {
    if (step_at(at.step).kind == Kind::text) again = std::max(again, at.offset);
  }
  const std::string held = std::exchange(held_, {});
  if (!has_opened_ && again == held.size() && again > 0) --again;
  cursors_.clear();
  close_call();
  put_text(std::string_view(held).substr(0, held.size() - again), out);
  push(std::string_view(held).substr(held.size() - again), out);
}

void CallParser::put_text(std::string_view text, ChatDelta& out) {
  for (const char c : text) {
    at_edge_ = at_edge_ && is_space(c);
    if (at_edge_) {
      blank_ += c;
    } else {
      (out.content += blank_) += c;
      blank_.clear();
    }
  }
}

bool CallParser::take_in_slot(char c, ChatDelta& out) {
  const Kind kind = step_at(cursors_[0].step).kind;
  if (kind == Kind::object) return take_in_object(c, out);
  if (kind == Kind::arguments) return take_in_arguments(c, out);
  take_in_parameter(c, out);
  return true;
}

bool CallParser::take_in_object(char c, ChatDelta& out) {
  Step step = object_.push(c);
  const std::string& arguments = object_.arguments();
  if (!is_open_ && object_.name() && step != Step::broken) {
    const int tool = tool_from(*object_.name());
    const bool is_known = tool < std::ssize(*tools_) && (*tools_)[tool].name == *object_.name();
    // Without tags, a name alone is too little to go on.
    const bool is_alone =
        step == Step::end && std::ranges::none_of(format_->graph.openers, is_bare);
    if (!is_known) step = Step::broken;
    if (is_known && (is_alone || !arguments.empty())) {
      open_call(tool, out);
      add_arguments(arguments.empty() ? "{}" : arguments, out);
      if (step == Step::more) return true;
    }
  }
  if (!is_open_ && step != Step::more) {
    cursors_.clear();
    in_slot_ = false;
    return false;
  }
  if (is_open_ && object_.took_argument()) {
    add_arguments(std::string_view(arguments).substr(arguments_.size()), out);
  } else if (step == Step::more) {
    held_ += c;
  }
  if (step == Step::more) return true;
  close_call();
  // The rest of an object that breaks off is text, unless the closing tag comes next.
  if (step == Step::broken) put_text(held_, out);
  held_.clear();
  move_to(step_at(cursors_[0].step).next[0], -1, out);
  return step == Step::end;
}

bool CallParser::take_in_arguments(char c, ChatDelta& out) {
  std::string json;
  const Step step = json_.push(c, json);
  add_arguments(json, out);
  if (step == Step::more) return true;
  close_call();
  move_to(step_at(cursors_[0].step).next[0], -1, out);
  return step == Step::end;
}

void CallParser::take_in_parameter(char c, ChatDelta& out) {
  const Cursor at = cursors_[0];
  const Graph::Step& step = step_at(at.step);
  std::string text;
  std::string json;
  const bool ends = slot_end_.push(c, text);
  if (step.kind != Kind::key) {
    for (const char byte : text) value_.push(byte, json);
    if (ends) value_.finish(json);
  } else if (key_ += text; ends) {
    json = arguments_.size() > 1 ? ", \"" : "\"";
    append_escaped(key_, json);
    json += "\": ";
  }
  add_arguments(json, out);
  if (ends) move_to(step_at(step.next[0]).next[0], at.tool, out);
}

void CallParser::open_call(int tool, ChatDelta& out) {
  const std::string& name = (*tools_)[tool].name;
  out.tool_calls.push_back({.index = calls_,
                            .id = new_call_id(*format_, name, settings_.earlier_calls + calls_),
                            .name = name});
  ++calls_;
  held_.clear();
  blank_.clear();
  is_open_ = has_opened_ = at_edge_ = true;
  may_end_ = false;
}

void CallParser::add_arguments(std::string_view json, ChatDelta& out) {
  if (json.empty()) return;
  if (out.tool_calls.empty()) out.tool_calls.push_back({.index = calls_ - 1});
  out.tool_calls.back().arguments += json;
  arguments_ += json;
}

void CallParser::close_call() {
  if (std::exchange(is_open_, false) && Json::accept(std::exchange(arguments_, {}))) ++valid_calls_;
}

}  // namespace lockstep::chat
