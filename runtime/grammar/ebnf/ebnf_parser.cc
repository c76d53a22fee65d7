#include "runtime/grammar/ebnf/ebnf_parser.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/text/utf8.h"

namespace lockstep::grammar {
namespace {

using Kind = Regex::Kind;

constexpr int max_depth = 64;

bool is_alphanumeric(char32_t c) {
  return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

class EbnfParser {
 public:
  EbnfParser(std::string_view source, Budget& budget) : text_(source), budget_(budget) {}

  std::vector<Regex> parse() {
    take("\xEF\xBB\xBF");
    number_of("root");
    for (skip_space(); at_ < text_.size();) {
      if (!at_definition()) malformed(R"(a rule must start as `name ::=` does)");
      const std::string_view name = take_name();
      const size_t rule = number_of(name);
      if (std::exchange(mentions_[rule].is_defined, true)) {
        malformed(fmt::format("{} is defined twice", name));
      }
      skip_space();
      take("::=");
      Regex body = alternatives(0);
      if (take(")")) malformed("a ) closes nothing");
      bodies_[rule] = std::move(body);
    }
    if (!mentions_[0].is_defined) refuse("the grammar has no rule named root, where answers start");
    for (const Mention& mention : mentions_) {
      at_ = mention.place;
      if (!mention.is_defined) malformed(fmt::format("{} is not defined", mention.name));
    }
    return std::move(bodies_);
  }

 private:
  // Of a rule, the first.
  struct Mention {
    std::string_view name;
    size_t place;
    bool is_defined = false;
  };

  [[noreturn]] void malformed(std::string_view why) const {
    const auto line = std::ranges::count(text_.substr(0, at_), '\n') + 1;
    refuse("the grammar is not valid EBNF: in line {}, {}", line, why);
  }

  bool sees(std::string_view text) const { return text_.substr(at_).starts_with(text); }

  bool take(std::string_view text) {
    const bool found = sees(text);
    if (found) at_ += text.size();
    return found;
  }

  // And comments.
  void skip_space() {
    const auto skip_to = [&](size_t place) { at_ = std::min(place, text_.size()); };
    while (skip_to(text_.find_first_not_of(" \t\r\n", at_)), sees("#")) {
      skip_to(text_.find_first_of("\r\n", at_));
    }
  }

  std::string_view take_name() {
    const size_t start = at_;
    while (at_ < text_.size() && (is_alphanumeric(text_[at_]) || sees("_") || sees("-"))) ++at_;
    return text_.substr(start, at_ - start);
  }

  bool at_definition() {
    const size_t start = at_;
    const bool is_named = !take_name().empty();
    skip_space();
    const bool found = is_named && sees("::=");
    at_ = start;
    return found;
  }

  size_t number_of(std::string_view name) {
    const auto [place, is_new] = numbers_.try_emplace(name, bodies_.size());
    if (is_new) {
      bodies_.emplace_back();
      mentions_.push_back({name, at_});
    }
    return place->second;
  }

  Regex alternatives(int depth) {
    Regex result{.kind = Kind::choice};
    do {
      Regex sequence;
      while (skip_space(), at_ < text_.size() && !sees("|") && !sees(")") && !at_definition()) {
        sequence.parts.push_back(element(depth));
      }
      budget_.spend(state_steps);
      result.parts.push_back(std::move(sequence));
    } while (take("|"));
    return result;
  }

  Regex element(int depth) {
    budget_.spend(state_steps);
    Regex part = atom(depth);
    skip_space();
    const std::optional<Count> count = quantifier();
    return count ? Regex::repeated(std::move(part), *count) : std::move(part);
  }

  std::optional<Count> quantifier() {
    if (take("*")) return Count{};
    if (take("+")) return Count{.min = 1};
    if (take("?")) return Count{.max = 1};
    if (!take("{")) return std::nullopt;
    const std::optional<int> min = take_count();
    const Count count{min.value_or(0),
                      take(",") ? take_count().value_or(unlimited) : min.value_or(-1)};
    if (!take("}") || count.empty()) malformed("a repeat must be as {3}, {3,} or {3,5} is");
    return count;
  }

  std::optional<int> take_count() {
    skip_space();
    int count = 0;
    const auto [end, error] =
        std::from_chars(text_.data() + at_, text_.data() + text_.size(), count);
    if (error != std::errc() || sees("-")) return std::nullopt;
    at_ = end - text_.data();
    skip_space();
    return count;
  }

  Regex atom(int depth) {
    if (take("(")) {
      if (depth == max_depth) malformed(fmt::format("groups are more than {} deep", max_depth));
      Regex inside = alternatives(depth + 1);
      if (!take(")")) malformed("a ( is not closed");
      return inside;
    }
    if (take("[")) return bracket();
    if (take(".")) return Regex::any_of({{0, last_character}});
    for (const std::string_view quote : {"\"", "'"}) {
      if (!take(quote)) continue;
      Regex text;
      while (!take(quote)) {
        const char32_t code = character();
        text.parts.push_back(Regex::any_of({{code, code}}));
      }
      return text;
    }
    const std::string_view name = take_name();
    if (name.empty()) {
      malformed(fmt::format("{} is out of place; put text in quotes",
                            text_.substr(at_, utf8::first(text_.substr(at_)).size)));
    }
    const auto call = static_cast<char32_t>(first_call + number_of(name));
    return Regex::any_of({{call, call}});
  }

  Regex bracket() {
    const bool negated = take("^");
    Regex::Ranges ranges;
    while (!take("]")) {
      const char32_t first = character();
      const char32_t last = !sees("-]") && take("-") ? character() : first;
      if (first > last) malformed("a range runs backwards");
      ranges.emplace_back(first, last);
    }
    return Regex::any_of(negated ? complement(std::move(ranges)) : std::move(ranges));
  }

  char32_t plain_character() {
    budget_.spend(state_steps);
    if (at_ == text_.size() || sees("\n") || sees("\r")) malformed("a quote or a [ is not closed");
    const utf8::Character next = utf8::first(text_.substr(at_));
    at_ += next.size;
    return next.code;
  }

  char32_t character() {
    if (!take("\\")) return plain_character();
    const char32_t code = plain_character();
    if (!is_alphanumeric(code)) return code;
    if (const size_t at = std::u32string_view(U"abtnvfre0").find(code); at != std::string::npos) {
      return U"\a\b\t\n\v\f\r\x1B"[at];
    }
    const size_t size = code == 'x' ? 2 : code == 'u' ? 4 : code == 'U' ? 8 : 0;
    const std::string_view digits = text_.substr(at_, size);
    uint32_t value = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
    if (size == 0 || static_cast<size_t>(end - digits.data()) != size || value > last_character) {
      malformed(fmt::format(R"(\{} starts no escape such as \n, \x41 or \u00e9)",
                            static_cast<char>(code)));
    }
    at_ += size;
    return value;
  }

  std::string_view text_;
  size_t at_ = 0;
  Budget& budget_;
  std::map<std::string_view, size_t> numbers_;
  std::vector<Mention> mentions_;
  std::vector<Regex> bodies_;
};

}  // namespace

std::vector<Regex> parse_ebnf(std::string_view source, Budget& budget) {
  return EbnfParser(source, budget).parse();
}

}  // namespace lockstep::grammar
