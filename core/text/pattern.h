#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "core/fields.h"

namespace lockstep::text {

/// A literal string or a regular expression to look for in valid UTF-8.
class Pattern {
 public:
  using OnMatch = std::function<void(size_t begin, size_t end)>;

  static Pattern literal(std::string text);
  /// In Oniguruma's syntax, which is what tokenizer.json holds.
  static Pattern regex(std::string_view source);
  /// From `{"String": ...}` or `{"Regex": ...}`.
  static Pattern from(const Config& setting);

  /// Finds the matches that do not overlap, from left to right.
  void for_each_match(std::string_view text, const OnMatch& on_match) const;
  std::string replace(std::string_view text, std::string_view with) const;

  /// Empty for a regular expression.
  const std::string& literal_text() const { return literal_; }

 private:
  class Regex;

  std::string literal_;
  std::shared_ptr<const Regex> regex_;
};

}  // namespace lockstep::text
