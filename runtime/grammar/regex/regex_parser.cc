#include "runtime/grammar/regex/regex_parser.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "core/text/utf8.h"

namespace lockstep::grammar {
namespace {

using Kind = Regex::Kind;
using Ranges = Regex::Ranges;

constexpr int max_depth = 64;

Ranges merged(Ranges ranges) {
  std::ranges::sort(ranges);
  Ranges result;
  for (const auto& range : ranges) {
    if (!result.empty() && range.first <= result.back().second + 1) {
      result.back().second = std::max(result.back().second, range.second);
    } else {
      result.push_back(range);
    }
  }
  return result;
}

// The characters of a general category, such as "Lu", or of a group of them, such as "L".
Ranges category(std::string_view name) {
  static const auto starts = [] {
    std::vector<std::pair<char32_t, std::string_view>> result;
    for (char32_t code = 0; code <= last_character; ++code) {
      const std::string_view of = utf8proc_category_string(static_cast<int32_t>(code));
      if (result.empty() || result.back().second != of) result.emplace_back(code, of);
    }
    result.emplace_back(last_character + 1, "");
    return result;
  }();
  Ranges ranges;
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    if (!starts[i].second.starts_with(name)) continue;
    ranges.emplace_back(starts[i].first, starts[i + 1].first - 1);
  }
  return ranges;
}

Ranges shorthand(char letter, bool wide) {
  if (letter == 'd') return wide ? category("Nd") : Ranges{{'0', '9'}};
  if (letter == 'w') {
    Ranges word{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (wide) word.emplace_back(0x80, last_character);
    return word;
  }
  if (!wide) return {{'\t', '\r'}, {' ', ' '}};
  return {{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},     {0xA0, 0xA0},
          {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
          {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

Regex around(Kind kind, Regex part) {
  Regex result{.kind = kind};
  result.parts.push_back(std::move(part));
  return result;
}

class Parser {
 public:
  Parser(std::string_view source, Reading reading, Budget& budget)
      : source_(source), rest_(source), budget_(budget), mode_{.wide = reading == Reading::wide} {}

  Regex parse() {
    Regex regex = choice(0);
    if (!rest_.empty()) malformed("a ) that closes nothing");
    return regex;
  }

 private:
  struct Mode {
    bool wide = false;
    bool ignore_case = false;
    bool dot_all = false;
  };

  size_t position() const { return utf8::length(source_.substr(0, source_.size() - rest_.size())); }

  [[noreturn]] void malformed(std::string_view what) const {
    refuse("{} is not a valid regular expression: it has {} at character {}", budget_.subject, what,
           position());
  }

  [[noreturn]] void unsupported(std::string_view what) const {
    cannot_enforce(budget_.subject, "it has {} at character {}; write it without", what,
                   position());
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) malformed("an unfinished group, class or escape");
    const utf8::Character character = utf8::first(rest_);
    rest_.remove_prefix(character.size);
    return character.code;
  }

  std::string_view take_until(char end) {
    const size_t size = rest_.find(end);
    if (size == std::string_view::npos) malformed(fmt::format("no closing {}", end));
    const std::string_view text = rest_.substr(0, size);
    rest_.remove_prefix(size + 1);
    return text;
  }

  Regex choice(int depth) {
    if (depth > max_depth) unsupported(fmt::format("groups more than {} deep", max_depth));
    Regex result{.kind = Kind::choice};
    do {
      Regex sequence;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        sequence.parts.push_back(repeated(atom(depth)));
        budget_.spend(state_steps + 8 * sequence.parts.back().characters.size());
      }
      result.parts.push_back(std::move(sequence));
    } while (take("|"));
    return result;
  }

  // Braces that hold anything else stand for themselves.
  std::optional<Count> quantifier() {
    if (take("*")) return Count{};
    if (take("+")) return Count{.min = 1};
    if (take("?")) return Count{.max = 1};
    if (!rest_.starts_with('{')) return std::nullopt;
    const size_t end = rest_.find_first_not_of("0123456789,", 1);
    if (end == std::string_view::npos || end == 1 || rest_[end] != '}') return std::nullopt;
    const std::string_view inside = rest_.substr(1, end - 1);
    const size_t comma = inside.find(',');
    if (comma != inside.rfind(',')) return std::nullopt;
    const auto number = [&](std::string_view digits, int64_t value) {
      if (digits.size() > 9) budget_.overrun();
      std::from_chars(digits.data(), digits.data() + digits.size(), value);
      return value;
    };
    const Count count{number(inside.substr(0, comma), 0),
                      number(inside.substr(comma + 1), unlimited)};
    rest_.remove_prefix(end + 1);
    if (count.empty()) malformed("a repeat whose minimum is above its maximum");
    return count;
  }

  Regex repeated(Regex part) {
    const std::optional<Count> count = quantifier();
    if (!count) return part;
    if (take("+")) unsupported("a possessive repeat");
    take("?");  // A lazy repeat matches the same texts.
    return Regex::repeated(std::move(part), *count);
  }

  Regex atom(int depth) {
    if (quantifier()) malformed("a repeat of nothing");
    if (take("(")) return group(depth);
    if (take("[")) return Regex::any_of(bracket());
    if (take("^") || take("\\A")) return {.kind = Kind::start};
    if (take("\\Z") || take("\\z")) return {.kind = Kind::end};
    if (take("$")) return dollar();
    if (take(".")) {
      if (mode_.dot_all) return Regex::any_of(complement({}));
      if (mode_.wide) return Regex::any_of(complement({{'\n', '\n'}}));
      return Regex::any_of(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    }
    if (take("\\b") || take("\\B")) unsupported("a word boundary");
    if (auto named = named_class(mode_.wide)) return Regex::any_of(*std::move(named));
    const char32_t code = single();
    return Regex::any_of(with_cases({{code, code}}, mode_.wide));
  }

  // Python's also matches before a last newline.
  Regex dollar() const {
    if (!mode_.wide) return {.kind = Kind::end};
    Regex newline = Regex::repeated(Regex::any_of({{'\n', '\n'}}), {.max = 1});
    Regex rest = around(Kind::sequence, std::move(newline));
    rest.parts.push_back({.kind = Kind::end});
    return around(Kind::ahead, std::move(rest));
  }

  Regex group(int depth) {
    const Mode outer = mode_;
    Kind kind = Kind::sequence;
    if (take("?=")) {
      kind = Kind::ahead;
    } else if (take("?!")) {
      kind = Kind::not_ahead;
      mode_.wide = !mode_.wide;
    } else if (take("?<=") || take("?<!")) {
      unsupported("a lookbehind");
    } else if (take("?P<") || take("?<")) {
      take_until('>');
    } else if (take("?")) {
      while (!take(":")) {
        if (take("i")) {
          mode_.ignore_case = true;
        } else if (take("s")) {
          mode_.dot_all = true;
        } else if (take(")")) {
          return {};  // The flags hold for the rest of the enclosing group.
        } else {
          unsupported("a kind of group, or a flag other than i and s");
        }
      }
    }
    Regex inside = choice(depth + 1);
    if (!take(")")) malformed("a ( that is not closed");
    mode_ = outer;
    return around(kind, std::move(inside));
  }

  Ranges bracket() {
    const bool negated = take("^");
    const bool wide = mode_.wide != negated;
    Ranges listed;
    Ranges named;
    do {
      if (take("[:") || take("&&")) unsupported("a POSIX class or an intersection of classes");
      if (const auto ranges = named_class(wide)) {
        named.insert(named.end(), ranges->begin(), ranges->end());
        continue;
      }
      const char32_t first = single();
      const char32_t last = !rest_.starts_with("-]") && take("-") ? single() : first;
      if (first > last) malformed("a range that runs backwards");
      listed.emplace_back(first, last);
    } while (!take("]"));
    listed = with_cases(std::move(listed), wide);
    listed.insert(listed.end(), named.begin(), named.end());
    return negated ? complement(std::move(listed)) : listed;
  }

  std::optional<Ranges> named_class(bool wide) {
    if (rest_.size() < 2 || rest_[0] != '\\') return std::nullopt;
    const char letter = static_cast<char>(rest_[1] | 0x20);
    if (std::string_view("dwsp").find(letter) == std::string_view::npos) return std::nullopt;
    const bool negated = letter != rest_[1];
    rest_.remove_prefix(2);
    budget_.spend(20'000);
    Ranges ranges;
    if (letter == 'p') {
      std::string name;
      take("{") ? void(name = take_until('}')) : utf8::append(name, take_character());
      if (!name.empty()) ranges = category(name);
      if (ranges.empty()) unsupported("a Unicode property that is not a general category");
    } else {
      ranges = shorthand(letter, wide != negated);
    }
    return negated ? complement(std::move(ranges)) : ranges;
  }

  char32_t single() {
    if (!take("\\")) return take_character();
    if (take("x{") || take("u{")) return hexadecimal(take_until('}'));
    const char32_t code = take_character();
    if (const size_t digits = code == 'x' ? 2 : code == 'u' ? 4 : code == 'U' ? 8 : 0) {
      if (rest_.size() < digits) malformed("an unfinished escape");
      const char32_t value = hexadecimal(rest_.substr(0, digits));
      rest_.remove_prefix(digits);
      return value;
    }
    const auto is_digit = [](char32_t c) { return c >= '0' && c <= '9'; };
    if (code == '0' && (rest_.empty() || !is_digit(rest_[0]))) return 0;
    if (is_digit(code) || code == 'k') unsupported("a backreference or an octal escape");
    if (const size_t at = std::u32string_view(U"abtnvfr").find(code); at != std::string::npos) {
      return '\a' + at;
    }
    if ((code | 0x20) >= 'a' && (code | 0x20) <= 'z') malformed("an unknown escape");
    return code;
  }

  char32_t hexadecimal(std::string_view digits) const {
    uint32_t value = 0;
    const char* end = digits.data() + digits.size();
    const auto [stop, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
    if (error != std::errc() || stop != end || value > last_character) malformed("a bad escape");
    return value;
  }

  // Beyond ASCII the engines fold case differently, so there it is none or all.
  Ranges with_cases(Ranges ranges, bool wide) const {
    if (!mode_.ignore_case) return ranges;
    for (const auto& [first, last] : Ranges(ranges)) {
      for (const char32_t a : {U'A', U'a'}) {
        const char32_t from = std::max(first, a);
        const char32_t to = std::min<char32_t>(last, a + 25);
        if (from <= to) ranges.emplace_back(from ^ 0x20, to ^ 0x20);
        if (from <= to && wide) {
          ranges.insert(ranges.end(), {{0x130, 0x131}, {0x17F, 0x17F}, {0x212A, 0x212A}});
        }
      }
      if (wide && last >= 0x80) {
        ranges.emplace_back(0x80, last_character);
        for (const char32_t letter : std::u32string_view(U"IKSiks")) {
          ranges.emplace_back(letter, letter);
        }
      }
    }
    return ranges;
  }

  std::string_view source_;
  std::string_view rest_;
  Budget& budget_;
  Mode mode_;
};

}  // namespace

Regex Regex::any_of(Ranges ranges) {
  return {.kind = Kind::characters, .characters = merged(std::move(ranges))};
}

Regex Regex::repeated(Regex part, Count count) {
  Regex result = around(Kind::repeat, std::move(part));
  result.count = count;
  return result;
}

Ranges complement(Ranges ranges) {
  Ranges result;
  char32_t next = 0;
  for (const auto& [first, last] : merged(std::move(ranges))) {
    if (first > next) result.emplace_back(next, first - 1);
    next = last + 1;
  }
  if (next <= last_character) result.emplace_back(next, last_character);
  return result;
}

Regex parse_regex(std::string_view source, Reading reading, Budget& budget) {
  return Parser(source, reading, budget).parse();
}

}  // namespace lockstep::grammar
