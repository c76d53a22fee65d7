#pragma once

#include <lockstep/chat.h>

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"
#include "runtime/chat/call_parser.h"

namespace lockstep::chat {

/// A request's tools, checked, and what it asks the model to do with them.
class Tools {
 public:
  enum class Choice { none, automatic, required };

  explicit Tools(const ChatRequest& request);

  /// `none` if there are no tools.
  Choice choice() const { return choice_; }
  bool parallel() const { return parallel_; }
  /// All of them, as the client wrote them.
  const Json& given() const { return given_; }
  /// Those that may be called.
  std::vector<Callable> callables(const CallFormat& format) const;

  /// The schema of one call.
  std::string call_schema(const CallFormat& format) const;
  /// The schema of a call that the model opens by itself. Empty if any call will do.
  std::string opened_call_schema(const CallFormat& format) const;
  /// The schema of one call, or else of what `answer` allows.
  std::string call_or_answer_schema(const CallFormat& format, const Json& answer) const;

  /// Tells a model of the tools, for a template that does not. `shown` stands for `given()`.
  std::string instructions(const CallFormat& format, const Json& shown) const;

 private:
  struct Tool {
    std::string name;
    Json parameters;
    bool strict = false;
    size_t place = 0;  ///< In `given_`.
  };

  static Tool read_tool(const Json& given, const std::string& field);
  void choose(const ChatRequest& request);
  /// Leaves only the tools that `given` names, and returns the choice among them.
  std::string narrow(const Json& given);
  void keep_only(const std::set<std::string>& names);
  Json any_call(const CallFormat& format, Json& definitions, bool only_strict = false) const;

  Json given_ = Json::array();
  std::vector<Tool> callable_;
  Choice choice_ = Choice::none;
  bool parallel_;
};

}  // namespace lockstep::chat
