#include "core/text/pattern.h"

#include <fmt/ranges.h>
#include <pcre2.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "core/fail.h"
#include "core/text/growth.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

/// The inside of a character class for `\s` or `\w`. PCRE2's own `\s` takes in U+180E, and its
/// `\w` leaves out marks.
std::string_view members_of(char escape) {
  if (escape == 's' || escape == 'S') return R"(\t-\r\x{85}\p{Z})";
  if (escape == 'w' || escape == 'W') {
    return R"(\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}\x{24B6}-\x{24E9})"
           R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189})";
  }
  return escape == 'h' || escape == 'H' ? "0-9a-fA-F" : "";
}

std::string translate_escape(char escape, bool in_class) {
  const std::string_view members = members_of(escape);
  const bool negated = escape < 'a';
  if (members.empty() || (in_class && negated)) return {'\\', escape};
  return in_class ? std::string(members) : fmt::format("[{}{}]", negated ? "^" : "", members);
}

/// The name in the `\p{NAME}` or `\P{NAME}` that a text starts with, or else nothing.
std::string_view property_at(std::string_view text) {
  const bool starts = text.starts_with("\\p{") || text.starts_with("\\P{");
  return starts && text.find('}') != text.npos ? text.substr(3, text.find('}') - 3) : "";
}

/// To PCRE2 a script's bare name also takes in the punctuation and marks that go with the script.
std::string translate_property(std::string_view escape) {
  std::string as_script = std::string(escape).insert(3, "sc=");
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(as_script.data()), as_script.size(),
                                   PCRE2_UTF, &error, &offset, nullptr);
  if (!code) return std::string(escape);
  pcre2_code_free(code);
  return as_script;
}

/// PCRE2 has no intersections. But where A lists general categories, `[A&&[^B]]` is all except B
/// and the other categories. Given a class of that form, this removes `[A&&[^` and returns those
/// others.
std::optional<std::string> take_intersection(std::string_view& source) {
  std::vector<std::string_view> others = {
      "Cc", "Cf", "Cn", "Co", "Cs", "Ll", "Lm", "Lo", "Lt", "Lu", "Mc", "Me", "Mn", "Nd", "Nl",
      "No", "Pc", "Pd", "Pe", "Pf", "Pi", "Po", "Ps", "Sc", "Sk", "Sm", "So", "Zl", "Zp", "Zs"};
  std::string_view rest = source.substr(1);
  while (rest.starts_with("\\p{")) {
    const std::string_view name = property_at(rest);
    const auto is_named = [&](std::string_view category) { return category.starts_with(name); };
    if (name.empty() || std::erase_if(others, is_named) == 0) return std::nullopt;
    rest.remove_prefix(name.size() + 4);
  }
  if (!rest.starts_with("&&[^") || !rest.substr(0, rest.find(']') + 2).ends_with("]]")) {
    return std::nullopt;
  }
  source = rest.substr(4);
  return fmt::format(R"(\p{{{}}})", fmt::join(others, R"(}\p{)"));
}

/// Rewrites what Oniguruma and PCRE2 read differently: some escapes, and classes within classes.
std::string translate(std::string_view source) {
  std::string result;
  int depth = 0;
  for (std::string_view rest = source; !rest.empty();) {
    size_t size = 1;
    if (depth > 0 && (rest.starts_with("[^") || rest.starts_with("&&"))) {
      reject("the regular expression {} uses {} inside a character class, which is not supported",
             source, rest.substr(0, 2));
    }
    if (const auto others = depth == 0 && rest[0] == '[' ? take_intersection(rest) : std::nullopt) {
      size = 0;
      depth = 2;
      result += "[^" + *others;
    } else if (const std::string_view property = property_at(rest); !property.empty()) {
      size = property.size() + 4;
      result += translate_property(rest.substr(0, size));
    } else if (rest.starts_with("\\u") && rest.size() >= 6) {
      size = 6;
      result += fmt::format("\\x{{{}}}", rest.substr(2, 4));
    } else if (rest[0] == '\\' && rest.size() >= 2) {
      size = 2;
      result += translate_escape(rest[1], depth > 0);
    } else if (depth > 0 && rest.starts_with("[:") && rest.find(":]") != std::string_view::npos) {
      size = rest.find(":]") + 2;
      result += rest.starts_with("[:punct:]") ? R"(\p{P}\p{S})" : rest.substr(0, size);
    } else if (rest[0] == '[') {
      if (depth++ == 0) result += '[';
    } else if (rest[0] == ']' && depth > 0) {
      if (--depth == 0) result += ']';
    } else {
      result += rest[0];
    }
    rest.remove_prefix(size);
  }
  return result;
}

std::string message_of(int code) {
  PCRE2_UCHAR message[256] = {};
  pcre2_get_error_message(code, message, sizeof(message));
  return reinterpret_cast<const char*>(message);
}

template <auto release>
struct Release {
  void operator()(auto* handle) const { release(handle); }
};

}  // namespace

class Pattern::Regex {
 public:
  explicit Regex(std::string_view source) : source_(source) {
    const std::string translated = translate(source);
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                              PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C,
                              &error, &offset, nullptr));
    if (!code_) reject("the regular expression {} is not valid: {}", source, message_of(error));
    // Where the system forbids generated code this fails, and matching is interpreted.
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
  }

  void for_each_match(std::string_view text, const OnMatch& on_match) const {
    const std::unique_ptr<pcre2_match_data, Release<pcre2_match_data_free>> match(
        pcre2_match_data_create(1, nullptr));
    if (!match) throw std::bad_alloc();
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());

    size_t last_end = std::string_view::npos;
    for (size_t from = 0; search(text, from, match.get());) {
      const size_t begin = bounds[0];
      const size_t end = bounds[1];
      if (end != last_end) on_match(begin, end);  // An empty match may not touch the last one.
      if (end == text.size()) return;
      last_end = end;
      from = begin < end ? end : end + utf8::first(text.substr(end)).size;
    }
  }

 private:
  bool search(std::string_view text, size_t from, pcre2_match_data* match) const {
    const auto run = [&](uint32_t options) {
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                         options | PCRE2_NO_UTF_CHECK, match, nullptr);
    };
    int status = run(0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = run(PCRE2_NO_JIT);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH) {
      reject("the tokenizer's regular expression {} cannot split this text: {}", source_,
             message_of(status));
    }
    return status >= 0;
  }

  std::string source_;
  std::unique_ptr<pcre2_code, Release<pcre2_code_free>> code_;
};

Pattern Pattern::literal(std::string text) {
  Pattern pattern;
  pattern.literal_ = std::move(text);
  return pattern;
}

Pattern Pattern::regex(std::string_view source) {
  Pattern pattern;
  pattern.regex_ = std::make_shared<Regex>(source);
  return pattern;
}

Pattern Pattern::from(const Config& setting) {
  const Config source = setting["Regex"];
  if (source) return regex(source.as_text());
  const std::string text = setting["String"].as_text();
  return text.empty() ? regex("") : literal(text);
}

void Pattern::for_each_match(std::string_view text, const OnMatch& on_match) const {
  if (text.empty()) return;
  if (regex_) return regex_->for_each_match(text, on_match);
  if (literal_.empty()) return;
  for (size_t at = 0; (at = text.find(literal_, at)) != std::string_view::npos;) {
    on_match(at, at + literal_.size());
    at += literal_.size();
  }
}

std::string Pattern::replace(std::string_view text, std::string_view with) const {
  std::string result;
  size_t done = 0;
  for_each_match(text, [&](size_t begin, size_t end) {
    result.append(text.substr(done, begin - done)).append(with);
    check_growth(result.size(), largest_from(text.size()));
    done = end;
  });
  result += text.substr(done);
  return result;
}

}  // namespace lockstep::text
