#pragma once

#include <cstdint>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "core/fail.h"
#include "core/thread_time.h"

namespace lockstep::grammar {

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  reject_field("structured_outputs", "structured_outputs: {}",
               fmt::format(format, std::forward<Args>(args)...));
}

// The refusal of something that is valid, but beyond what a grammar can do, or do within bounds.
class Unenforceable : public Error {
 public:
  Unenforceable(std::string subject, std::string_view message)
      : Error(ErrorCode::invalid_argument, fmt::format("structured_outputs: {}", message),
              "structured_outputs"),
        subject_(std::move(subject)) {}

  const std::string& subject() const { return subject_; }

 private:
  std::string subject_;
};

template <typename... Args>
[[noreturn]] void cannot_enforce(const std::string& subject, fmt::format_string<Args...> why,
                                 Args&&... args) {
  throw Unenforceable(subject, fmt::format("cannot enforce {}: {}", subject,
                                           fmt::format(why, std::forward<Args>(args)...)));
}

[[noreturn]] inline void abandon() {
  throw Error(ErrorCode::unavailable, "the request was stopped before its constraint compiled");
}

// Bounds a compile. It counts steps, so that a constraint passes or fails alike on every machine.
// A step is a few nanoseconds or one byte allocated. The clock only backs up those estimates.
class Budget {
 public:
  // What a trial throws once it has spent its share. It is no `Error`, so nothing takes it for one.
  struct Heavy {};

  // With a `fraction` above 1 it is a trial, which has that part of the steps.
  Budget(int64_t steps, int fraction, std::stop_token stop)
      : left_(steps),
        heavy_below_(steps - steps / fraction),
        deadline_(thread_time() + max_time),
        stop_(std::move(stop)) {}

  void spend(int64_t steps) {
    left_ -= steps;
    if (left_ < heavy_below_) {
      if (left_ < 0) overrun();
      throw Heavy();  // NOLINT(bugprone-std-exception-baseclass)
    }
    unchecked_ += steps;
    if (unchecked_ < 1'000'000) return;
    unchecked_ = 0;
    if (stop_.stop_requested()) abandon();
    if (thread_time() > deadline_) overrun();
  }

  [[noreturn]] void overrun() const {
    throw Unenforceable(
        subject,
        subject + " is past the compile budget; simplify it, or lower its counts and lengths");
  }

  int64_t left() const { return left_; }

  // Names what is being compiled, while it lives.
  class Subject {
   public:
    Subject(Budget& budget, std::string name)
        : budget_(budget), outer_(std::exchange(budget.subject, std::move(name))) {}
    Subject(const Subject&) = delete;
    ~Subject() { budget_.subject = std::move(outer_); }

   private:
    Budget& budget_;
    std::string outer_;
  };

  // What is being compiled, for errors: `"pattern" at #/properties/code`.
  std::string subject = "the constraint";

 private:
  static constexpr std::chrono::seconds max_time{20};

  int64_t left_;
  int64_t heavy_below_;
  int64_t unchecked_ = 0;
  std::chrono::nanoseconds deadline_;
  std::stop_token stop_;
};

}  // namespace lockstep::grammar
