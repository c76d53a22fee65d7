#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "parallel/transport/communicator.h"
#include "parallel/transport/ring.h"
#include "parallel/world/mesh.h"
#include "parallel/world/watch/lifeline.h"

namespace lockstep {

/// The processes that a launcher started, or those of a host's communicator.
class Processes {
 public:
  virtual ~Processes() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // All call these four together, and what they return must not outlive this.

  /// A new host communicator among them. A long wait calls `poll`, which may throw.
  virtual std::unique_ptr<Communicator> connect(std::function<void()> poll) = 0;
  /// The same among those of this one's stage.
  virtual std::unique_ptr<Communicator> connect_stage(Mesh mesh, std::function<void()> poll) = 0;
  /// From each stage's first rank to the next's, and from the last to the first. Null on the rest.
  virtual std::unique_ptr<Ring> connect_ring(Mesh mesh, std::function<void()> poll) = 0;
  /// Null if they share no memory, and MPI lets no second thread call it.
  virtual std::unique_ptr<Lifeline> connect_lifeline() = 0;

  /// Notes that a rank has failed, so that nothing here waits for all of them again.
  virtual void abandon() = 0;
  /// Throws if MPI's thread level is too low for an engine with or without a thread of its own.
  virtual void check_thread_level(bool own_thread) const = 0;
};

/// How many processes the launcher's environment variables announce; 1 without a launcher, or with
/// `LOCKSTEP_STANDALONE=1`.
int launched_process_count();
int launched_rank();
/// See `Launch::relays_output`.
bool launcher_relays_output();
/// Whether several processes are announced, and MPI is given no way to find the others.
bool launched_without_pmi();

/// The launcher's processes on this host, which may be the ranks of several engines.
struct Neighbours {
  int count = 1;
  int index = 0;  ///< This process's place among them.
};
Neighbours launched_neighbours();

struct Meeting;
/// Meets the other processes with no launcher. Throws in a build without Gloo.
std::unique_ptr<Processes> meet_processes(const Meeting& meeting);

// Each of these throws in a build without MPI.

/// Starts MPI.
std::unique_ptr<Processes> join_processes();
/// Duplicates a host's `MPI_Comm`, given by its address and size or by its Fortran handle.
std::unique_ptr<Processes> adopt_processes(const void* comm, size_t bytes);
std::unique_ptr<Processes> adopt_processes(int fortran_handle);

}  // namespace lockstep
