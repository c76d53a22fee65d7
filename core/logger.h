#pragma once

#include <fmt/core.h>
#include <lockstep/log.h>

#include <utility>

namespace lockstep {

/// Formats messages for a host's sink, which may be empty. If it throws, only the message is lost.
class Logger {
 public:
  Logger() = default;
  explicit Logger(LogSink sink) : sink_(std::move(sink)) {}

  template <typename... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::info, format, std::forward<Args>(args)...);
  }

  template <typename... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    write(LogLevel::warning, format, std::forward<Args>(args)...);
  }

  template <typename... Args>
  void write(LogLevel level, fmt::format_string<Args...> format, Args&&... args) const {
    try {
      if (sink_) sink_(level, fmt::format(format, std::forward<Args>(args)...));
    } catch (...) {  // NOLINT(bugprone-empty-catch): there is nowhere left to report it.
    }
  }

 private:
  LogSink sink_;
};

}  // namespace lockstep
