#pragma once

// For a host whose processes were started without MPI, as by Ray or Kubernetes.

#include <lockstep/export.h>
#include <lockstep/job.h>
#include <lockstep/log.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

/// Where a job's processes meet, and which of them this one is. Each process is one rank.
struct Rendezvous {
  int rank = 0;
  int world_size = 1;
  std::string master_addr = "127.0.0.1";  ///< Rank 0's host, as the others reach it.
  int master_port = 29501;
  /// The secret that all ranks share; if empty, `LOCKSTEP_JOB_TOKEN`. Only a job on a loopback
  /// address may have none.
  std::string token;
  double timeout = 0;  ///< The seconds to wait for the others. 0 means 600.

  LogSink log;
  /// Called several times a second during the wait. It may throw, to give up.
  std::function<void()> poll;
  std::vector<int> nodes;  ///< If given, each rank's node, by which messages then name it.
};

/// A job for `EngineOptions::job`. All ranks call this, in any order, and it returns when all have.
/// At the timeout it throws an error that names those that are missing. No launcher's variable is
/// read.
LOCKSTEP_API std::shared_ptr<Job> join_job(const Rendezvous& rendezvous);

}  // namespace lockstep
