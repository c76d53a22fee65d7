#pragma once

#include <string_view>

namespace lockstep {

class Worker;

/// An order for every rank of every stage to run one function between two steps, like vLLM's
/// `collective_rpc`. The function may use the collectives of the whole job.
struct CallWorkers {
  std::string_view method;  ///< Its name in worker_methods.cc.
  std::string_view arguments;
};

/// One rank's part of it.
void call_worker_method(Worker& worker, const CallWorkers& call);

/// On the ranks other than 0. An error that all ranks agree on is rank 0's to report, so this
/// returns. Any other is thrown, and ends the job.
void run_worker_method(Worker& worker, const CallWorkers& call);

}  // namespace lockstep
