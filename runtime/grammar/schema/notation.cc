#include "runtime/grammar/schema/notation.h"

#include <map>
#include <utility>
#include <vector>

#include "runtime/grammar/regex/regex.h"
#include "runtime/grammar/regex/spelling.h"

namespace lockstep::grammar {
namespace {

// In a string with no pattern. An escaped pair of surrogates is one character.
constexpr std::string_view character_regex =
    R"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})|)"
    R"(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))";
// Keys that could be taken for something else, or for less than they are.
constexpr std::string_view quoted_keys_regex = R"(:|<|^[\s}"]|^$)";

Dfa barring(Dfa bytes, std::string_view marker, Budget& budget) {
  if (marker.empty() || bytes.empty()) return bytes;
  return both(bytes, bytes_avoiding(bytes_regex(marker), budget), budget);
}

}  // namespace

Dfa Notation::strings(const Dfa& texts, Budget& budget) const {
  if (!is_raw()) return barring(as_json_strings(texts, budget), barred, budget);
  return enclosed(quote, barring(as_utf8(texts, budget), quote, budget), quote, budget);
}

Dfa Notation::keys(const Dfa& texts, Budget& budget) const {
  if (!is_raw()) return strings(texts, budget);
  const Dfa quoted = containing(quoted_keys_regex, Reading::wide, budget);
  return either(as_utf8(without(texts, quoted, budget), budget),
                strings(both(texts, quoted, budget), budget), budget);
}

Dfa Notation::any_string(bool may_be_empty, Budget& budget) const {
  if (is_raw()) return strings(with_length(any_text(), {may_be_empty ? 0 : 1}, budget), budget);
  const auto regex = fmt::format(R"re("({}){}")re", character_regex, may_be_empty ? '*' : '+');
  return barring(as_utf8(matching(regex, budget), budget), barred, budget);
}

Dfa Notation::character(Budget& budget) const {
  const Dfa one =
      is_raw() ? with_length(any_text(), {1, 1}, budget) : matching(character_regex, budget);
  return barring(as_utf8(one, budget), (is_raw() ? quote : barred).substr(0, 1), budget);
}

std::string bytes_regex(std::string_view bytes) {
  std::string regex;
  for (const unsigned char byte : bytes) regex += fmt::format("\\x{:02x}", byte);
  return regex;
}

Dfa bytes_avoiding(std::string_view regex, Budget& budget) {
  const Dfa any_bytes{{{.edges = {{0, 0xFF, 0}}, .final = true}}};
  return without(any_bytes, containing(regex, Reading::narrow, budget), budget);
}

Dfa without_empty(const Dfa& texts, Budget& budget) {
  if (texts.empty() || !texts.states[0].final) return texts;
  // `without` would drop a grammar's calls. So the start moves to the end, and a copy that is not
  // final takes its place.
  Dfa result = texts;
  for (Dfa::State& state : result.states) {
    for (Dfa::Edge& edge : state.edges) {
      if (edge.to == 0) edge.to = static_cast<int>(texts.states.size());
    }
  }
  result.states.push_back(result.states[0]);
  result.states[0].final = false;
  return reduced(std::move(result), budget);
}

Dfa enclosed(std::string_view open, const Dfa& bytes, std::string_view close, Budget& budget) {
  if (bytes.empty()) return {};
  Dfa result;
  for (const unsigned char byte : open) {
    result.states.push_back({.edges = {{byte, byte, static_cast<int>(result.states.size()) + 1}}});
  }
  // A state of `bytes` or -1, and how much of `close` has come since one that is final.
  using Place = std::pair<int, size_t>;
  std::vector<Place> places{{0, 0}};
  std::map<Place, int> numbers{{places[0], static_cast<int>(open.size())}};
  for (size_t done = 0; done < places.size(); ++done) {
    const auto [from, closed] = places[done];
    budget.spend(state_steps + 2048);
    Dfa::State state{.final = closed == close.size()};
    for (char32_t byte = 0; byte <= 0xFF && !state.final; ++byte) {
      const auto is_at = [&](size_t at) { return byte == static_cast<unsigned char>(close[at]); };
      Place to{from < 0 ? -1 : bytes.next(from, byte),
               closed > 0 && is_at(closed) ? closed + 1 : 0};
      if (from >= 0 && bytes.states[from].final && is_at(0)) to.second = 1;
      if (to == Place{-1, 0}) continue;
      const auto [number, is_new] = numbers.try_emplace(to, open.size() + places.size());
      if (is_new) places.push_back(to);
      state.add(byte, byte, number->second);
    }
    result.states.push_back(std::move(state));
  }
  return reduced(std::move(result), budget);
}

}  // namespace lockstep::grammar
