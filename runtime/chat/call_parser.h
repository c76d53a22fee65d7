#pragma once

#include <lockstep/chat.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "runtime/chat/call_scanner.h"

namespace lockstep::chat {

/// How calls stand in an answer. A tag has its only '<' at its start.
struct CallSyntax {
  std::string_view open;
  std::string_view close;
  std::string_view arguments_key = "arguments";  ///< The usual one. Either is read.
  bool bare = false;         ///< A call that starts the answer, or follows one, needs no tag.
  std::string_view before;   ///< What may stand before the first call, besides white space.
  std::string_view after;    ///< And after each.
  bool constrained = false;  ///< The text is sure to be calls, so arguments need not be held.
};

inline constexpr CallSyntax kHermes{.open = "<tool_call>", .close = "</tool_call>"};
inline constexpr CallSyntax kLlama3{
    .open = "<|python_tag|>", .arguments_key = "parameters", .bare = true, .after = ";,"};
/// What a constraint lets through: only calls, or else a call or an answer in JSON.
inline constexpr CallSyntax kOnlyCalls{
    .bare = true, .before = "[", .after = ",]", .constrained = true};
inline constexpr CallSyntax kCallOrJson{.bare = true};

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

}  // namespace lockstep::chat
