#pragma once

#include <lockstep/chat.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/calls/call_format.h"
#include "runtime/calls/markers.h"
#include "runtime/calls/parameter_types.h"
#include "runtime/chat/call_scanner.h"
#include "runtime/chat/json_scanner.h"
#include "runtime/chat/value_reader.h"

namespace lockstep::chat {

struct Callable {
  std::string name;
  ParameterTypes types;
};

/// Tells calls from content, in any format. It takes a byte at a time, so how the text is cut
/// cannot matter. Text is a call once it has named a tool and begun its arguments, which then go
/// out as they come. Until then it is held, and goes to the content if it comes to nothing.
class CallParser {
 public:
  struct Settings {
    bool parallel = true;
    bool only_at_start = false;  ///< Of the answer.
    bool constrained = false;    ///< The answer is sure to be calls, so a part of one is no text.
    int earlier_calls = 0;       ///< In the conversation.
  };

  CallParser(const CallFormat& format, std::vector<Callable> tools, const Settings& settings);
  /// A copy that finds calls anywhere.
  CallParser anywhere() const;

  void push(std::string_view text, ChatDelta& out);
  void finish(bool cut_off, ChatDelta& out);
  /// Whether there are calls, and the arguments of each are whole and valid.
  bool called() const { return calls_ > 0 && valid_calls_ == calls_; }

 private:
  /// One way to read what is held.
  struct Cursor {
    int step;
    int tool = -1;      ///< Within a name, the first that starts so.
    size_t offset = 0;  ///< Bytes of the step's text, or of the name.
    bool operator==(const Cursor&) const = default;
  };

  const Graph::Step& step_at(int step) const { return format_->graph.steps[step]; }
  bool may_call() const { return settings_.parallel || calls_ == 0; }
  /// The first tool whose name is not less, or the number of them.
  int tool_from(std::string_view name) const;

  void take(char c, ChatDelta& out);
  void begin(char c);
  /// Returns false if no cursor takes the byte.
  bool advance(char c, ChatDelta& out);
  void reach(int step, int tool, std::vector<Cursor>& cursors) const;
  void move_to(int step, int tool, ChatDelta& out);
  /// Acts on the steps that take no byte to enter.
  void arrive(ChatDelta& out);
  void give_up(ChatDelta& out);
  void put_text(std::string_view text, ChatDelta& out);

  /// Each returns false if it has left the slot without taking the byte.
  bool take_in_slot(char c, ChatDelta& out);
  bool take_in_object(char c, ChatDelta& out);
  bool take_in_arguments(char c, ChatDelta& out);
  void take_in_parameter(char c, ChatDelta& out);

  void open_call(int tool, ChatDelta& out);
  void add_arguments(std::string_view json, ChatDelta& out);
  void close_call();

  const CallFormat* format_;
  std::shared_ptr<const std::vector<Callable>> tools_;  ///< By name. Shared among the choices.
  Settings settings_;

  std::vector<Cursor> cursors_;  ///< None in plain text, and just one in a slot.
  bool in_slot_ = false;
  std::string held_;
  bool has_opened_ = false;  ///< The cursors have been through a call.
  bool may_end_ = false;     ///< And since then through all that must follow it.
  bool at_edge_ = true;      ///< No content has come since the start, or since the last call.
  std::string blank_;        ///< The white space there, which is dropped if it stands alone.

  CallScanner object_;
  JsonScanner json_;
  MarkerFinder slot_end_;
  std::string key_;
  ValueReader value_;

  bool is_open_ = false;
  std::string arguments_;  ///< Of the open call.
  int calls_ = 0;
  int valid_calls_ = 0;
};

}  // namespace lockstep::chat
