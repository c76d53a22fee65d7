#pragma once

#include <lockstep/engine.h>

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/logger.h"
#include "launch/cli/console.h"
#include "launch/cli/node_ranks.h"
#include "launch/cli/nodes.h"

namespace lockstep::cli {

/// Rank 0's part of a command that needs a model.
struct Steps {
  /// Optional. Checks what it can before the model is loaded, which may take minutes.
  std::function<void()> prepare;
  std::function<void(Engine&)> work;
  bool bounded_queue = false;  ///< Otherwise the work paces itself, and is never refused.
};

/// What every command shares: this process's place in the job, and its console.
class Session {
 public:
  /// Waits for the job's other processes. Without this, the session has no job.
  void join();
  /// Until `take_place`, each process speaks for itself.
  void put_off_joining() { logs_errors_ = true; }
  /// Once the flags are parsed. With a place, it starts the node's other ranks with `arguments`,
  /// and waits for all nodes. Without, it joins any launcher's job.
  void take_place(std::optional<Place> place, const std::vector<std::string>& arguments);

  /// Whether this is rank 0, which alone prints results.
  bool leads() const { return launch_.rank == 0; }
  int processes() const { return launch_.size; }
  /// Whether this is the one command on a node other than 0.
  bool heads_other_node() const { return heads_other_node_; }
  bool launcher_relays_output() const { return launch_.relays_output; }

  Console& console() { return console_; }
  LogSink log_sink();
  Logger log() { return Logger(log_sink()); }

  /// Adds the job, the log and the download bar to what the flags gave.
  EngineOptions attach(EngineOptions options);

  /// Runs what all ranks do together, with attached options, and sees to it that the job ends even
  /// if a rank falls silent.
  void watch(EngineOptions options, const std::function<void(const EngineOptions&)>& work);

  /// Runs what may fail on some hosts only, before the model is loaded. Those ranks then say why,
  /// and the others do not wait for them.
  void prepare_on_each_rank(const std::function<void()>& work);

  /// Loads the model on every rank. Rank 0 then does the work, and the others follow it.
  void run(EngineOptions options, const Steps& steps);

  /// Logs the error that ended a command, unless that is left to rank 0. Returns the exit status.
  int report(const std::exception& error);

 private:
  Launch launch_ = read_launch();
  NodeRanks node_ranks_;  ///< They exit once the job has been left.
  bool heads_other_node_ = false;
  std::shared_ptr<Job> job_;
  Console console_{launch_.rank};
  bool logs_errors_ = leads();  ///< One that all ranks agree on at the start is left to rank 0.
};

/// 2 for bad usage or input, and 1 for a failure while running.
int exit_status(const std::exception& error);

}  // namespace lockstep::cli
