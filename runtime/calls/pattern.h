#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::chat {

inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

struct Part;
using Pattern = std::vector<Part>;

/// One piece of the way that calls are spelt. A name comes before its arguments, in the same list.
struct Part {
  enum class Kind {
    text,
    gap,        ///< Any white space, or none. `text` is what is written.
    word,       ///< Letters and digits, which mean nothing. `text` is a regex for those offered.
    name,       ///< Of a tool.
    object,     ///< `{"name": ..., "arguments": ...}`.
    arguments,  ///< As one object.

    // Each of these runs up to the text that follows it. A value's `text` stands at both its ends.
    key,
    value,         ///< A raw string or JSON, as the tool's schema says.
    string_value,  ///< A raw string.
    json_value,    ///< JSON.

    done,        ///< The call is whole, though its closing tags may be yet to come.
    either,      ///< One of `branches`. The first is what is written.
    unoffered,   ///< A branch that is read if it is there, but never written.
    parameters,  ///< A branch for each argument.
    calls,       ///< The first branch for each call, with the second between them.
    end,         ///< Only in a graph.
  };

  /// A part with no branches, which can be a constant.
  struct Slot {
    Kind kind;
    std::string_view text;
  };

  Part(const char* marker) : text(marker) {}
  Part(Slot slot) : kind(slot.kind), text(slot.text) {}
  Part(Kind what, std::vector<Pattern> choices) : kind(what), branches(std::move(choices)) {}

  Kind kind = Kind::text;
  std::string_view text;
  std::vector<Pattern> branches;
};

inline bool is_value(Part::Kind kind) {
  return kind == Part::Kind::value || kind == Part::Kind::string_value ||
         kind == Part::Kind::json_value;
}

/// A pattern laid out for a reader.
struct Graph {
  struct Step {
    Part::Kind kind;  ///< A fork is `either`, and no other kind has branches.
    std::string_view text;
    std::vector<int> next;
  };

  /// Adds the steps that may come first from `step` on. A gap or a word may also be passed over.
  void reach(int step, std::vector<int>& found) const;
  /// Null if there is none.
  const Step* find(Part::Kind kind) const;

  std::vector<Step> steps;
  int start = 0;
  /// What a first call may begin with. A bare bracket does so only at the start of an answer.
  std::vector<std::string_view> openers;
};

inline bool is_bare(std::string_view opener) { return opener.size() == 1; }

Graph graph_of(const Pattern& pattern);

}  // namespace lockstep::chat
