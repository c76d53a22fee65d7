#include "core/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/text/byte_level.h"
#include "core/text/character_map.h"
#include "core/text/growth.h"
#include "core/text/pattern.h"
#include "core/text/utf8.h"

namespace lockstep::text {
namespace {

using Step = std::function<std::string(std::string_view)>;

/// NFC, NFD, NFKC or NFKD.
class UnicodeForm {
 public:
  explicit UnicodeForm(std::string_view name)
      : options_(static_cast<utf8proc_option_t>(
            UTF8PROC_STABLE | (name.size() == 4 ? UTF8PROC_COMPAT : 0) |
            (name.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE))) {}

  std::string operator()(std::string_view text) const {
    std::string result;
    result.reserve(text.size());
    Codes run;
    for (size_t at = 0; at < text.size();) {
      const auto [code, size, state] = utf8::first(text.substr(at));
      at += size;
      // Nothing joins these to what came before, though utf8proc 2.8 thinks so of U+11A7.
      if (code < 0x80 || code == 0x11A7) flush(run, result);
      if (code < 0x80 && (at == text.size() || (text[at] & 0x80) == 0)) {
        result += static_cast<char>(code);
      } else {
        decompose(code, run);
      }
    }
    flush(run, result);
    return result;
  }

 private:
  using Codes = std::vector<utf8proc_int32_t>;

  void decompose(char32_t code, Codes& run) const {
    utf8proc_int32_t parts[32];  // The longest decomposition, of U+FDFA, has 18.
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts,
                                               std::size(parts), options_, nullptr);
    run.insert(run.end(), parts, parts + count);
  }

  /// utf8proc's own ordering takes quadratic time on a long run of marks.
  static void order_marks(Codes& run) {
    const auto rank = [](int32_t code) { return utf8proc_get_property(code)->combining_class; };
    for (auto first = run.begin(); first != run.end();) {
      first = std::find_if(first, run.end(), rank);
      const auto last = std::find_if_not(first, run.end(), rank);
      if (last - first > 1) std::ranges::stable_sort(first, last, {}, rank);
      first = last;
    }
  }

  void flush(Codes& run, std::string& result) const {
    if (run.empty()) return;
    order_marks(run);
    run.resize(utf8proc_normalize_utf32(run.data(), std::ssize(run), options_));
    for (const utf8proc_int32_t code : run) utf8::append(result, code);
    run.clear();
  }

  utf8proc_option_t options_;
};

std::string strip_accents(std::string_view text) {
  std::string result;
  utf8::for_each(text, [&](char32_t code, std::string_view bytes) {
    if (utf8proc_category_string(static_cast<utf8proc_int32_t>(code))[0] != 'M') result += bytes;
  });
  return result;
}

Step make_step(const Config& setting) {
  const std::string type = setting["type"].as_text();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") return UnicodeForm(type);
  if (type == "Lowercase") return utf8::to_lower;
  if (type == "StripAccents") return strip_accents;
  if (type == "ByteLevel") return to_byte_level;
  if (type == "Precompiled") return CharacterMap(setting["precompiled_charsmap"]);
  if (type == "Prepend") {
    return [prefix = setting["prepend"].as_text()](std::string_view text) {
      return text.empty() ? std::string() : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    return [pattern = Pattern::from(setting["pattern"]), with = setting["content"].as_text()](
               std::string_view text) { return pattern.replace(text, with); };
  }
  if (type == "Strip") {
    return [left = setting.flag("strip_left", true),
            right = setting.flag("strip_right", true)](std::string_view text) {
      if (left) text = utf8::strip_left(text, utf8::is_space);
      return std::string(right ? utf8::strip_right(text, utf8::is_space) : text);
    };
  }
  setting["type"].unsupported(
      "NFC, NFD, NFKC, NFKD, Lowercase, StripAccents, ByteLevel, Precompiled, Prepend, Replace or "
      "Strip");
}

}  // namespace

void Normalizer::add(const Config& setting) {
  if (!setting) return;
  if (steps_.size() >= max_steps) setting.complain("is one step too many for a normaliser");
  if (setting["type"].as_text() == "Sequence") {
    for (const Config& part : setting["normalizers"].items()) add(part);
  } else {
    steps_.push_back(make_step(setting));
  }
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const Step& step : steps_) {
    result = step(result);
    check_growth(result.size(), largest_from(text.size()));
  }
  return result;
}

}  // namespace lockstep::text
