#include "runtime/grammar/regex/spelling.h"

#include <algorithm>
#include <map>
#include <set>

namespace lockstep::grammar {
namespace {

using Edges = std::vector<Dfa::Edge>;

Edges clipped(const Edges& edges, std::initializer_list<std::pair<char32_t, char32_t>> ranges) {
  Edges result;
  for (const auto& [low, high] : ranges) {
    for (const auto& [first, last, to] : edges) {
      if (first > high || last < low) continue;
      result.push_back({std::max(first, low), std::min(last, high), to});
    }
  }
  return result;
}

// The states of `texts` keep their numbers, and those inside a character follow them.
class Speller {
 public:
  Speller(const Dfa& texts, Budget& budget) : texts_(texts), budget_(budget) {
    bytes_.states.resize(texts.states.size());
  }

  Dfa utf8() {
    for (size_t i = 0; i < texts_.states.size(); ++i) {
      const Dfa::State& old = texts_.states[i];
      Dfa::State state{.edges = clipped(old.edges, {{0, 0x7F}}), .final = old.final};
      add_multibyte(old.edges, state);
      for (const Dfa::Edge& edge : clipped(old.edges, {{first_call, ~char32_t{0}}})) {
        state.edges.push_back(edge);
      }
      bytes_.states[i] = std::move(state);
    }
    return reduced(std::move(bytes_), budget_);
  }

  Dfa json() {
    if (texts_.empty()) return {};
    const int closed = shared({.final = true});
    for (size_t i = 0; i < texts_.states.size(); ++i) {
      const Dfa::State& old = texts_.states[i];
      Dfa::State state{.edges = clipped(old.edges, {{' ', '!'}, {'#', '['}, {']', 0x7F}})};
      add_multibyte(old.edges, state);
      add_escapes(static_cast<int>(i), state);
      if (old.final) state.edges.push_back({'"', '"', closed});
      std::ranges::sort(state.edges);
      bytes_.states[i] = std::move(state);
    }
    // The opening quote takes the place of state 0, which moves to the end.
    const int moved = static_cast<int>(bytes_.states.size());
    for (Dfa::State& state : bytes_.states) {
      for (Dfa::Edge& edge : state.edges) edge.to = edge.to == 0 ? moved : edge.to;
    }
    bytes_.states.push_back({.edges = {{'"', '"', moved}}});
    std::swap(bytes_.states.front(), bytes_.states.back());
    return reduced(std::move(bytes_), budget_);
  }

 private:
  int shared(Dfa::State state) {
    const auto [place, is_new] = known_.try_emplace(state, bytes_.states.size());
    budget_.spend(is_new ? 2 * state_steps : 32);
    if (is_new) bytes_.states.push_back(std::move(state));
    return place->second;
  }

  void add_multibyte(const Edges& edges, Dfa::State& state) {
    if (edges.empty() || edges.back().last < 0x80) return;
    add_bytes(clipped(edges, {{0x80, 0x7FF}}), 0, 1, 0xC0, 32, state);
    add_bytes(clipped(edges, {{0x800, 0xD7FF}, {0xE000, 0xFFFF}}), 0, 2, 0xE0, 16, state);
    add_bytes(clipped(edges, {{0x10000, last_character}}), 0, 3, 0xF0, 5, state);
  }

  // Adds the `count` bytes from `byte` up, each of which picks a block of the characters from
  // `first` on, and is followed by `more` bytes.
  void add_bytes(const Edges& edges, char32_t first, int more, char32_t byte, char32_t count,
                 Dfa::State& state) {
    const char32_t size = 1 << (6 * more);
    for (char32_t i = 0; i < count;) {
      budget_.spend(8);
      const char32_t low = first + i * size;
      const auto edge = std::ranges::lower_bound(edges, low, {}, &Dfa::Edge::last);
      if (edge == edges.end()) return;
      if (edge->first >= low + size) {
        i = (edge->first - first) / size;
      } else if (edge->first <= low && edge->last >= low + size - 1) {
        const char32_t end = std::min<char32_t>(count, (edge->last + 1 - first) / size);
        int to = edge->to;
        for (int left = 0; left < more; ++left) to = shared({.edges = {{0x80, 0xBF, to}}});
        state.add(byte + i, byte + end - 1, to);
        i = end;
      } else {
        Dfa::State inner;
        add_bytes(edges, low, more - 1, 0x80, 64, inner);
        state.add(byte + i, byte + i, shared(std::move(inner)));
        ++i;
      }
    }
  }

  int before(std::string_view text, int to) {
    for (size_t i = text.size(); i-- > 0;) {
      const auto byte = static_cast<char32_t>(text[i]);
      to = shared({.edges = {{byte, byte, to}}});
    }
    return to;
  }

  void add_escapes(int from, Dfa::State& state) {
    constexpr std::pair<char, char> escapes[] = {
        {'"', '"'}, {'\\', '\\'}, {'b', '\b'}, {'f', '\f'}, {'n', '\n'}, {'r', '\r'}, {'t', '\t'}};
    std::set<int> reached;
    for (const Dfa::Edge& edge : state.edges) reached.insert(edge.to);
    Dfa::State escape;
    for (const auto& [letter, character] : escapes) {
      const int to = texts_.next(from, character);
      if (to < 0) continue;
      escape.add(letter, letter, to);
      reached.insert(to);
    }
    Dfa::State last_digits[2];
    for (const auto& [first, last, to] : clipped(texts_.states[from].edges, {{0, 0x1F}})) {
      for (char32_t code = first; code <= last && !reached.contains(to); ++code) {
        const char digit = "0123456789abcdef"[code % 16];
        last_digits[code / 16].add(digit, digit, to);
      }
    }
    Dfa::State digits;
    for (const int i : {0, 1}) {
      if (!last_digits[i].edges.empty()) digits.add('0' + i, '0' + i, shared(last_digits[i]));
    }
    if (!digits.edges.empty()) escape.add('u', 'u', before("00", shared(digits)));
    if (!escape.edges.empty()) state.edges.push_back({'\\', '\\', shared(escape)});
  }

  const Dfa& texts_;
  Budget& budget_;
  Dfa bytes_;
  std::map<Dfa::State, int> known_;
};

}  // namespace

Dfa as_utf8(const Dfa& texts, Budget& budget) { return Speller(texts, budget).utf8(); }

Dfa as_json_strings(const Dfa& texts, Budget& budget) { return Speller(texts, budget).json(); }

}  // namespace lockstep::grammar
