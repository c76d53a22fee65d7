#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launch/front/front.h"

namespace lockstep::front {

class Dispatcher;

/// The replicas that a front starts itself. They die with the thread that made this.
class Children {
 public:
  /// They will take only `key`.
  Children(const FrontOptions& options, const std::string& key, Dispatcher& dispatcher, Logger log);
  ~Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  /// Starts those that are missing, kills those that hang, and tells the dispatcher where they
  /// listen. Throws if one cannot load the model.
  void tend();

 private:
  using Clock = std::chrono::steady_clock;

  struct Child {
    pid_t process = 0;
    int report = -1;          ///< The pipe on which it gives its address, until it has.
    Clock::time_point start;  ///< When it did, or when it may again.
    std::chrono::seconds pause{0};
    bool served = false;  ///< Since it started.
    bool ever_served = false;
  };

  void start(size_t index);
  void read_report(size_t index);
  void bury(size_t index, int status);

  const FrontOptions& options_;
  Dispatcher& dispatcher_;
  const Logger log_;
  const std::string program_;
  std::vector<std::string> environment_;
  std::vector<Child> children_;
};

/// What a process that a front has started knows of that.
struct Seat {
  int index = 0;
  std::string key;

  /// Nothing in any other process.
  static std::optional<Seat> read();
  static void report(const std::string& url);
};

}  // namespace lockstep::front
