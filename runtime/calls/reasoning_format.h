#pragma once

#include <lockstep/request.h>

#include <span>
#include <string_view>
#include <vector>

#include "runtime/calls/named.h"

namespace lockstep::chat {

/// How a model sets its reasoning apart, as the markers that lead from one place in an answer to
/// another. The parser and the constraint both go by this.
struct ReasoningFormat {
  /// Other text at `start` or in the `gap` after the reasoning begins the answer. A marker that
  /// leads to `end` counts only if the text ends with it.
  enum class Place { start, reasoning, gap, answer, end };

  struct Move {
    Place from;
    std::string_view marker;
    Place to;
  };

  std::vector<std::string_view> names;  ///< As --reasoning-parser takes them.
  std::vector<std::string_view> signs;  ///< One of these in a chat template shows the format.
  std::vector<Move> moves;              ///< The usual opening is first, and its closing second.
  ReasoningStart usual_start = ReasoningStart::undecided;  ///< If the prompt does not say.
  bool framed = false;  ///< All text has a header, and a call stands in place of one.

  std::string_view open() const { return moves[0].marker; }
  std::string_view close() const { return moves[1].marker; }
  std::vector<std::string_view> markers() const;
};

std::span<const ReasoningFormat> reasoning_formats();
/// Null if there is no such format.
inline const ReasoningFormat* find_reasoning_format(std::string_view name) {
  return find_named(reasoning_formats(), name);
}

}  // namespace lockstep::chat
