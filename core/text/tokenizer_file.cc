#include "core/text/tokenizer_file.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/fail.h"
#include "core/model_file.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

/// `tokenizers` rounds a decimal's digits to a double and then divides by a power of ten, which may
/// be off in the last bit. That bit breaks ties between spellings, so we must be off as well.
std::optional<double> round_twice(std::string_view number) {
  const size_t point = number.find('.');
  if (point == std::string_view::npos) return std::nullopt;
  const std::string_view fraction = number.substr(point + 1);
  const std::string digits = std::string(number.substr(0, point)).append(fraction);
  int64_t whole = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), whole);
  if (error != std::errc() || *end != '\0') return std::nullopt;
  return static_cast<double>(whole) / std::pow(10.0, fraction.size());
}

}  // namespace

/// Walks the JSON just far enough to lift out the two big tables. What it skips is checked later,
/// by the real parser.
class TokenizerFile::Reader {
 public:
  Reader(TokenizerFile& file, std::string name)
      : file_(file), name_(std::move(name)), json_(file.json_) {}

  Config read() {
    utf8::require_valid(json_, name_);
    each_member([&](std::string_view key) {
      if (key != "model" || peek() != '{') return skip_value();
      each_member([&](std::string_view field) { read_model_field(field); });
    });
    rest_ += json_.substr(copied_);
    try {
      return Config::parse(rest_, name_);
    } catch (const Error&) {
      unexpected("valid JSON");
    }
  }

 private:
  void read_model_field(std::string_view field) {
    const char opener = peek();
    const bool is_vocabulary = field == "vocab" && (opener == '{' || opener == '[');
    const bool is_merges = field == "merges" && opener == '[';
    if (!is_vocabulary && !is_merges) return skip_value();

    rest_.append(json_.substr(copied_, at_ - copied_)).append(opener == '[' ? "[]" : "{}");
    if (is_merges) {
      each_item('[', ']', [&] { file_.merges_.push_back(read_merge()); });
    } else if (opener == '[') {
      each_item('[', ']', [&] { read_scored_token(); });
    } else {
      each_member([&](std::string_view token) { file_.vocabulary_.push_back({token, read_id()}); });
    }
    copied_ = at_;
  }

  /// Either `"a b"` or `["a", "b"]`.
  Merge read_merge() {
    Merge merge;
    if (accept('[')) {
      merge.left = read_string();
      expect(',');
      merge.right = read_string();
      expect(']');
      return merge;
    }
    const std::string_view both = read_string();
    const size_t space = both.find(' ');
    if (space == std::string_view::npos) unexpected("a merge of two tokens");
    return {both.substr(0, space), both.substr(space + 1)};
  }

  void read_scored_token() {
    const auto id = static_cast<TokenId>(file_.scores_.size());
    if (id > Vocabulary::max_id) unexpected("a smaller vocabulary");
    expect('[');
    file_.vocabulary_.push_back({read_string(), id});
    expect(',');
    file_.scores_.push_back(read_score());
    expect(']');
  }

  double read_score() {
    peek();
    double score = 0;
    const auto [end, error] = std::from_chars(json_.data() + at_, json_.end(), score);
    if (error != std::errc() || !std::isfinite(score)) unexpected("a score");
    const std::string_view number(json_.data() + at_, end);
    at_ += number.size();
    return round_twice(number).value_or(score);
  }

  TokenId read_id() {
    peek();
    TokenId id = -1;
    const char* end = std::from_chars(json_.data() + at_, json_.data() + json_.size(), id).ptr;
    if (id < 0 || id > Vocabulary::max_id) {
      unexpected(fmt::format("a token id from 0 to {}", Vocabulary::max_id));
    }
    at_ = end - json_.data();
    return id;
  }

  std::string_view read_string() {
    expect('"');
    const std::string_view plain = read_plain();
    if (next() == '"') return plain;

    std::string& text = file_.unescaped_.emplace_back(plain);
    do {
      utf8::append(text, read_escape());
      text += read_plain();
    } while (next() != '"');
    return text;
  }

  /// Up to the next quote or backslash.
  std::string_view read_plain() {
    size_t end = at_;
    while (end < json_.size() && json_[end] != '"' && json_[end] != '\\') ++end;
    const size_t begin = std::exchange(at_, end);
    return json_.substr(begin, end - begin);
  }

  char32_t read_escape() {
    const char letter = next();
    const size_t known = std::string_view("\"\\/bfnrt").find(letter);
    if (known != std::string_view::npos) return std::u32string_view(U"\"\\/\b\f\n\r\t")[known];
    if (letter != 'u') unexpected("an escape");
    const char32_t high = read_hex();
    if (high < 0xD800 || high > 0xDFFF) return high;
    const char32_t low = next() == '\\' && next() == 'u' ? read_hex() : 0;
    if (high > 0xDBFF || low < 0xDC00 || low > 0xDFFF) unexpected("a surrogate pair");
    return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
  }

  char32_t read_hex() {
    const char digits[] = {next(), next(), next(), next()};
    uint32_t code = 0;
    if (std::from_chars(digits, digits + 4, code, 16).ptr != digits + 4) unexpected("a hex digit");
    return code;
  }

  void skip_value() {
    for (size_t depth = 0;;) {
      const char c = peek();
      if (depth == 0 && (c == ',' || c == '}' || c == ']')) return;
      if (c == '{' || c == '[') ++depth;
      if (c == '}' || c == ']') --depth;
      if (c == '"') {
        read_string();
      } else {
        next();
      }
    }
  }

  template <typename ReadItem>
  void each_item(char open, char close, const ReadItem& read_item) {
    expect(open);
    if (accept(close)) return;
    do {
      read_item();
    } while (accept(','));
    expect(close);
  }

  template <typename ReadValue>
  void each_member(const ReadValue& read_value) {
    each_item('{', '}', [&] {
      const std::string_view key = read_string();
      expect(':');
      read_value(key);
    });
  }

  /// Skips white space.
  char peek() {
    for (size_t at = at_; at < json_.size(); ++at) {
      const char c = json_[at];
      if (c == ' ' || c == '\n' || c == '\r' || c == '\t') continue;
      at_ = at;
      return c;
    }
    unexpected("more");
  }

  char next() {
    if (at_ == json_.size()) unexpected("more");
    return json_[at_++];
  }

  bool accept(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }

  void expect(char c) {
    if (!accept(c)) unexpected(fmt::format("'{}'", c));
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    Config::parse(json_, name_);  // If this is not JSON at all, it says why and where.
    reject("{} is damaged: expected {} near byte {}", name_, wanted, at_);
  }

  TokenizerFile& file_;
  std::string name_;
  std::string_view json_;
  size_t at_ = 0;
  std::string rest_;  ///< The JSON up to `copied_`, with the two tables emptied.
  size_t copied_ = 0;
};

TokenizerFile::TokenizerFile(const std::filesystem::path& path) {
  if (path.filename() == tiktoken_name) {
    read_tiktoken(path);
  } else {
    json_ = read_model_text(path.parent_path(), path.filename(), /*max_mebibytes=*/256);
    settings_ = Reader(*this, path.string()).read();
  }
}

bool TokenizerFile::has_token(std::string_view spelling) const {
  for (const Config& token : settings_["added_tokens"].items()) {
    if (token["content"].as_text() == spelling) return true;
  }
  return std::ranges::count(vocabulary_, spelling, &Vocabulary::Entry::spelling) > 0;
}

}  // namespace lockstep::text
