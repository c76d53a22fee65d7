#pragma once

#include <lockstep/export.h>

#include <memory>

namespace lockstep {

/// What a launcher's environment variables say of this process. With `LOCKSTEP_STANDALONE=1` it is
/// rank 0 of 1.
struct LOCKSTEP_API Launch {
  int rank = 0;
  int size = 1;
  /// Whether stdout and stderr were handed to a launcher, which hides a failure to write them.
  bool relays_output = false;

  /// Starts no MPI, and waits for nobody.
  static Launch read();
};

/// The processes that a launcher such as `mpirun` or `srun` started together.
class LOCKSTEP_API Job {
 public:
  /// Starts MPI, and ends it when the job is destroyed; once a process. Without a launcher, MPI is
  /// left alone and the job is this one process.
  static std::shared_ptr<Job> join();

  virtual ~Job() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
};

}  // namespace lockstep
