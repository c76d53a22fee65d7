#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::jinja {

inline constexpr size_t max_source_bytes = size_t{1} << 20;
/// Of any one string, and of the output.
inline constexpr size_t max_text_bytes = size_t{64} << 20;
/// Of the template's syntax, and of lists and dicts within each other.
inline constexpr int max_nesting = 200;
/// Of blocks, expressions and macro calls in progress at once.
inline constexpr int max_recursion = 800;
inline constexpr size_t max_steps = 20'000'000;
inline constexpr size_t bytes_per_step = 64;
/// Of the thread's own time. Steps differ in cost, and this stops a template made of the dearest.
inline constexpr int max_seconds = 5;

/// A fault in a template, or in the values that it was given. `Template` adds the line.
struct Problem : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] void throw_problem(fmt::string_view format, fmt::format_args args);

template <typename... Args>
[[noreturn]] void problem(fmt::format_string<Args...> format, Args&&... args) {
#if FMT_VERSION >= 100000
  throw_problem(format.get(), fmt::make_format_args(args...));
#else
  throw_problem(format, fmt::make_format_args(args...));
#endif
}

/// Bounds the time and memory of one rendering. A step is a node of the template, an item of a
/// list, or `bytes_per_step` of text.
class Budget {
 public:
  explicit Budget(size_t steps = max_steps) : limit_(steps) {}

  void spend(size_t steps) {
    if (steps >= next_check_ - spent_) return spend_and_check(steps);
    spent_ += steps;
  }

 private:
  static constexpr size_t steps_between_checks = 256;

  void spend_and_check(size_t steps);

  size_t limit_;
  size_t spent_ = 0;
  size_t next_check_ = steps_between_checks;
  std::optional<double> start_;  ///< Set by the first check, which a short chat never reaches.
};

/// Counts one level of recursion for as long as it lives.
class Level {
 public:
  Level(int& depth, int limit) : depth_(depth) {
    if (depth_ == limit) problem("it nests or recurses more than {} levels deep", limit);
    ++depth_;
  }
  ~Level() { --depth_; }
  Level(const Level&) = delete;
  Level& operator=(const Level&) = delete;

 private:
  int& depth_;
};

/// Appends, up to `max_text_bytes`.
void append(std::string& text, std::string_view more);
/// Nothing when the count is negative.
std::string repeated(std::string_view text, int64_t count);

}  // namespace lockstep::jinja
