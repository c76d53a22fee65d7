#include "core/text/jinja/bounds.h"

#include "core/thread_time.h"

namespace lockstep::jinja {
namespace {

[[noreturn]] void too_long() { problem("it makes a text of more than {} bytes", max_text_bytes); }

}  // namespace

void throw_problem(fmt::string_view format, fmt::format_args args) {
  throw Problem(fmt::vformat(format, args));
}

void Budget::spend_and_check(size_t steps) {
  if (steps > limit_ || spent_ + steps > limit_) problem("it takes more than {} steps", limit_);
  spent_ += steps;
  next_check_ = spent_ + steps_between_checks;
  const double now = std::chrono::duration<double>(thread_time()).count();
  if (!start_) start_ = now;
  if (now - *start_ > max_seconds) problem("it takes more than {} seconds", max_seconds);
}

void append(std::string& text, std::string_view more) {
  if (text.size() + more.size() > max_text_bytes) too_long();
  text += more;
}

std::string repeated(std::string_view text, int64_t count) {
  std::string result;
  if (text.empty() || count <= 0) return result;
  if (static_cast<size_t>(count) > max_text_bytes / text.size()) too_long();
  const size_t size = text.size() * count;
  result.reserve(size);
  result += text;
  while (result.size() < size) result.append(result, 0, size - result.size());
  return result;
}

}  // namespace lockstep::jinja
