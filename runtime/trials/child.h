#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::trials {

/// A program that is spawned, so that it shares nothing with a library's host. What it prints comes
/// here, and it is killed when this goes.
class Child {
 public:
  /// The first argument is the program's file.
  explicit Child(const std::vector<std::string>& arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  /// The next line, or nothing if none came in time or it has `ended`.
  std::optional<std::string> read_line(std::chrono::milliseconds patience);
  bool ended() const { return ended_; }
  /// Kills it unless it has ended, and waits, so that its GPU is free. Returns the signal that
  /// ended it, or 0.
  int stop();

 private:
  pid_t process_ = 0;
  int output_ = -1;
  std::string unread_;
  bool ended_ = false;
};

}  // namespace lockstep::trials
