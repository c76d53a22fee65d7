#include "launch/cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdio>
#include <ctime>

#include "core/descriptor.h"
#include "core/fail.h"

namespace lockstep::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";

void write_stderr(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (c == '\n') {
      result += "\\n";
    } else if (static_cast<unsigned char>(c) < ' ' || c == '\x7f') {
      result += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result;
}

std::string time_stamp() {
  const std::time_t now = std::time(nullptr);
  std::tm utc = {};
  char text[32];
  return {text, std::strftime(text, sizeof(text), "%FT%TZ ", ::gmtime_r(&now, &utc))};
}

size_t terminal_width() {
  winsize size = {};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::Console(int rank) : terminal_(::isatty(STDERR_FILENO) != 0) { set_rank(rank); }

void Console::set_rank(int rank) {
  const std::scoped_lock lock(mutex_);
  rank_ = rank;
  label_ = rank == 0 ? "" : fmt::format("[rank {}] ", rank);
}

void Console::set_level(LogLevel level) {
  const std::scoped_lock lock(mutex_);
  level_ = level;
}

void Console::stamp_times() {
  const std::scoped_lock lock(mutex_);
  stamped_ = true;
}

void Console::set_label(const std::string& label) {
  const std::scoped_lock lock(mutex_);
  label_ = fmt::format("[{}] ", label);
}

void Console::log(LogLevel level, std::string_view message) {
  constexpr std::string_view kLabels[] = {"debug: ", "", "warning: ", "error: "};
  const std::scoped_lock lock(mutex_);
  if (level < level_ || (rank_ != 0 && level == LogLevel::info && level_ == level)) return;
  const std::string_view erase = bar_.empty() ? "" : kEraseLine;
  if (level == LogLevel::error) bar_.clear();
  write_stderr(fmt::format("{}{}{}{}{}\n{}", erase, stamped_ ? time_stamp() : "",
                           kLabels[static_cast<int>(level)], label_, escaped(message), bar_));
}

void Console::progress(double fraction, std::string_view text) {
  constexpr int kWidth = 20;
  const std::scoped_lock lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  const bool ended = fraction >= 1;
  if (rank_ != 0 || level_ > LogLevel::info || (!ended && now < next_draw_)) return;
  next_draw_ = now + std::chrono::milliseconds(terminal_ ? 100 : 3000);
  if (ended) next_draw_ = now;

  fraction = std::clamp(fraction, 0.0, 1.0);
  std::string line =
      fmt::format("[{:-<{}}] {:3}% {}", std::string(static_cast<size_t>(fraction * kWidth), '#'),
                  kWidth, static_cast<int>(fraction * 100), escaped(text));
  // A line that wraps cannot be erased.
  bar_ = terminal_ && !ended ? line.substr(0, terminal_width() - 1) : "";
  write_stderr(fmt::format("{}{}", terminal_ ? kEraseLine : "", bar_.empty() ? line + "\n" : bar_));
}

void print(std::string_view text) {
  if (text.empty()) return;
  if (std::fwrite(text.data(), text.size(), 1, stdout) == 1 && std::fflush(stdout) == 0) return;
  if (errno == EPIPE) throw ReaderGone();
  fail("cannot write to stdout: {}", errno_text());
}

bool is_standard_stream(const std::string& path) {
  struct stat named = {};
  if (::stat(path.c_str(), &named) != 0) return false;
  return std::ranges::any_of(std::array{STDOUT_FILENO, STDERR_FILENO}, [&](int descriptor) {
    struct stat open = {};
    return ::fstat(descriptor, &open) == 0 && open.st_dev == named.st_dev &&
           open.st_ino == named.st_ino &&
           (S_ISFIFO(open.st_mode) || S_ISSOCK(open.st_mode) || ::isatty(descriptor) != 0);
  });
}

std::string in_bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const auto power = static_cast<int>(std::bit_width(bytes) - 1) / 10;
  const double value = std::ldexp(static_cast<double>(bytes), -10 * power);
  return fmt::format("{:.1f} {}iB", value, "KMGTPE"[power - 1]);
}

}  // namespace lockstep::cli
