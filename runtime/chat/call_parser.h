#pragma once

#include <lockstep/chat.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "runtime/calls/call_scanner.h"
#include "runtime/calls/call_syntax.h"

namespace lockstep::chat {

/// Tells calls from content. It looks at each byte at most twice, so how the text is cut cannot
/// matter. Only white space and separators that stand alone beside a call are dropped.
class CallParser {
 public:
  CallParser(const CallSyntax& syntax, std::set<std::string> names, bool parallel);

  void push(std::string_view text, ChatDelta& out);
  void finish(bool cut_off, ChatDelta& out);
  bool called() const { return calls_ > 0 && !streaming_; }

 private:
  enum class State { text, opened, object, closing };

  /// Each returns false if `c` shows that what is held is no call.
  bool take(char c, ChatDelta& out);
  bool take_text(char c);
  bool take_object(char c, ChatDelta& out);
  bool take_closing(char c, ChatDelta& out);

  void begin_object();
  std::optional<std::string> known_name() const;
  bool read_call();
  void emit(ToolCall call, ChatDelta& out);
  void end_call();
  void release(ChatDelta& out);

  CallSyntax syntax_;
  std::shared_ptr<const std::set<std::string>> names_;  ///< Shared among a request's choices.
  bool parallel_;

  State state_ = State::text;
  std::string held_;
  size_t matched_ = 0;   ///< Bytes of the tag that is due.
  bool at_edge_ = true;  ///< No content has come since the start, or since the last call.
  CallScanner scanner_;
  ToolCall call_;           ///< One that waits for its closing tag.
  bool streaming_ = false;  ///< The last call's arguments are going out as they come.
  int calls_ = 0;
};

/// Finds the calls in reasoning. They count only if the answer ends with the reasoning still open,
/// so all from the first one on is held back until that is known.
class CallsInReasoning {
 public:
  explicit CallsInReasoning(CallParser parser) : parser_(std::move(parser)) {}

  /// Returns what is reasoning in either case.
  std::string push(std::string_view text);
  /// What is held, for when it was all reasoning.
  const std::string& held() const { return held_; }
  /// For when the answer has ended. Returns the parser, which knows whether there were calls.
  const CallParser& finish(ChatDelta& out);

 private:
  CallParser parser_;
  std::string held_;
  ChatDelta found_;  ///< In `held_`.
};

}  // namespace lockstep::chat
