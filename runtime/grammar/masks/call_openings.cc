#include "runtime/grammar/masks/call_openings.h"

#include <algorithm>
#include <deque>
#include <string>

#include "runtime/calls/call_scanner.h"

namespace lockstep::grammar {
namespace {

struct State {
  bool at_edge;     // A brace would open a call.
  std::string tag;  // The start of one, which has its only '<' there.
  bool thinking;
  bool operator==(const State&) const = default;
};

}  // namespace

CallOpenings::CallOpenings(const chat::CallSyntax& syntax, const Vocabulary& vocabulary,
                           const std::function<bool(std::string_view)>& may_begin)
    : vocabulary_(vocabulary), tags_{syntax.open, chat::kThink, chat::kThinkEnd} {
  add_states(syntax);
  masks_.assign(next_.size(), std::vector<uint32_t>(vocabulary.words()));
  for (int from = 0; from < std::ssize(next_); ++from) {
    for (TokenId token = 0; token < vocabulary.size(); ++token) {
      int state = from;
      const std::string_view rest = advance(state, token);
      // A special token may be hidden, and the text around it would then join up.
      const bool splits_tag = vocabulary.special[token] && within_tag_[from];
      set_bit(masks_[from], token,
              !vocabulary.bytes[token].empty() && !splits_tag && (rest.empty() || may_begin(rest)));
    }
  }
}

void CallOpenings::add_states(const chat::CallSyntax& syntax) {
  std::deque<State> states{{syntax.bare, "", false}, {syntax.bare, "", true}};
  const auto after = [&](const State& from, char c) -> int {
    if (from.at_edge && c == '{') return opened_by_brace;
    State to{from.at_edge && (chat::is_space(c) || syntax.after.find(c) != std::string::npos),
             (c == '<' ? "" : from.tag) + c, from.thinking};
    if (to.tag == syntax.open) {
      if (!from.thinking) return opened;
      to = {true, "", true};
    }
    // A call without a tag may also start the reasoning, or the answer after it.
    if (is_tag(to.tag)) to = {syntax.bare, "", to.tag == chat::kThink};
    if (std::ranges::none_of(tags_, [&](auto tag) { return tag.starts_with(to.tag); })) to.tag = "";
    const auto place = static_cast<int>(std::ranges::find(states, to) - states.begin());
    if (place == std::ssize(states)) states.push_back(std::move(to));
    return place;
  };
  while (next_.size() < states.size()) {
    const State& from = states[next_.size()];
    within_tag_.push_back(!from.tag.empty());
    auto& row = next_.emplace_back();
    for (int byte = 0; byte < 256; ++byte) {
      row[byte] = static_cast<int8_t>(after(from, static_cast<char>(byte)));
    }
  }
}

bool CallOpenings::is_tag(std::string_view text) const {
  return std::ranges::find(tags_, text) != tags_.end();
}

std::string_view CallOpenings::advance(int& state, TokenId token) const {
  std::string_view bytes = vocabulary_.bytes[token];
  if (vocabulary_.special[token] && !is_tag(bytes)) return {};
  while (!bytes.empty() && state != opened) {
    const int8_t next = next_[state][static_cast<uint8_t>(bytes[0])];
    if (next != opened_by_brace) bytes.remove_prefix(1);
    state = std::max<int>(next, opened);
  }
  return bytes;
}

}  // namespace lockstep::grammar
