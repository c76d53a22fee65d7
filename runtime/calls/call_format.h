#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "runtime/calls/named.h"
#include "runtime/calls/pattern.h"

namespace lockstep::chat {

/// How a model spells calls. The parser, the constraint and the prompt's writer all go by this.
struct CallFormat {
  enum class Ids {
    any,
    nine,     ///< Nine letters or digits.
    counted,  ///< `functions.NAME:INDEX`, with the index counted over the conversation.
  };

  /// How a `kValue` that is no string is spelt.
  enum class Values {
    json,
    python_words,  ///< JSON, but for `True`, `False` and `None` on their own.
    python,
  };

  std::vector<std::string_view> names;  ///< As --tool-call-parser takes them.
  Pattern pattern;                      ///< One or more calls in a row.
  /// One of these in a prompt shows the format, where the template renders no calls.
  std::vector<std::string_view> signs;
  std::string_view arguments_key = "arguments";  ///< In a `kObject`. "parameters" is read too.
  /// If set, the strings in `kArguments` stand raw between two of these, and the keys are bare.
  std::string_view quote;
  std::string_view stop;        ///< A token that ends an answer with calls.
  bool ends_reasoning = false;  ///< A call ends reasoning that is still open.
  std::string_view reasoning;   ///< A format of reasoning that it cannot do without.
  Ids ids = Ids::any;
  Values values = Values::json;

  Graph graph = graph_of(pattern);

  /// All the fixed texts in a call.
  std::vector<std::string_view> markers() const;
};

std::span<const CallFormat> call_formats();
/// Null if there is no such format.
inline const CallFormat* find_call_format(std::string_view name) {
  return find_named(call_formats(), name);
}

/// For a model whose template says nothing of calls.
const CallFormat& hermes_format();
/// JSON with no tags, which any model can be made to write.
const CallFormat& bare_format();

}  // namespace lockstep::chat
