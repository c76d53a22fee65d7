#pragma once

#include <lockstep/log.h>

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

namespace lockstep::cli {

/// The log and the progress bar, which share stderr. Any thread may use it.
class Console {
 public:
  explicit Console(int rank);

  void set_rank(int rank);
  /// Ranks other than 0 leave out `info`, which would only repeat rank 0's, unless debugging.
  void set_level(LogLevel level);
  /// Starts each line with the time, for a command that runs for days.
  void stamp_times();
  /// Starts each message with this in brackets, for one of several that share stderr.
  void set_label(const std::string& label);

  /// Writes one line, with control characters escaped.
  void log(LogLevel level, std::string_view message);
  /// Redraws the bar on a terminal, and elsewhere writes it as a line every few seconds. A
  /// `fraction` of 1 ends it.
  void progress(double fraction, std::string_view text);

 private:
  std::mutex mutex_;
  int rank_ = 0;
  const bool terminal_;
  LogLevel level_ = LogLevel::info;
  bool stamped_ = false;
  std::string label_;
  std::string bar_;  ///< What stands on the terminal's last line.
  std::chrono::steady_clock::time_point next_draw_;
};

/// Thrown when whoever read stdout has gone, as `head` does.
struct ReaderGone : std::exception {};

/// Writes a result to stdout, unbuffered.
void print(std::string_view text);

/// Whether a path names the pipe, socket or terminal that stdout or stderr goes to.
bool is_standard_stream(const std::string& path);

/// Such as "1.5 GiB".
std::string in_bytes(uint64_t bytes);

}  // namespace lockstep::cli
