#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>
#include <vector>

namespace lockstep::cli {

/// A node's ranks after the first, which starts them with its own arguments. None outlives it.
class NodeRanks {
 public:
  NodeRanks() = default;
  NodeRanks(const NodeRanks&) = delete;
  /// Gives them a moment to exit, and then kills them.
  ~NodeRanks();

  /// On the main thread, whose end is theirs.
  void start(std::vector<std::string> arguments, int first_rank, int count);
  /// Throws if one has ended.
  void check();
  void kill_all();

  /// This process's place among its node's.
  static int index();
  /// In one that was started: leaves stop signals to the first, and dies with it.
  static void attach_to_parent();

 private:
  struct Child {
    pid_t process;
    int rank;
  };

  void await_exits(std::chrono::seconds longest);

  std::vector<Child> children_;
};

}  // namespace lockstep::cli
