#include <optional>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "parallel/transport/host_region.h"
#include "parallel/transport/mpi_calls.h"
#include "parallel/transport/mpi_communicator.h"
#include "parallel/transport/mpi_ring.h"
#include "parallel/world/mpi_lifeline.h"
#include "parallel/world/processes.h"

namespace lockstep {
namespace {

std::unique_ptr<Communicator> connect_all(MPI_Comm comm, std::function<void()> poll) {
  auto mpi = make_mpi_communicator(comm, poll);
  return prefer_shared_memory(std::move(mpi), std::move(poll));
}

/// The ranks of `parent` that give the same `group`, in their order.
struct Subgroup {
  Subgroup(const OwnComm& parent, int group) {
    check_mpi(MPI_Comm_split(parent.get(), group, parent.rank(), &comm), "MPI_Comm_split");
  }
  Subgroup(const Subgroup&) = delete;
  ~Subgroup() { MPI_Comm_free(&comm); }

  MPI_Comm comm = MPI_COMM_NULL;
};

int thread_level() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  return level;
}

/// MPI ends the process on a call that comes too early or too late, and may on the wrong thread.
void require_usable_mpi() {
  int started = 0;
  MPI_Initialized(&started);
  if (!started) reject("MPI has not been started; call MPI_Init_thread first");
  if (finalised()) reject("MPI has been finalised; make and destroy engines before MPI_Finalize");
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  if (!is_main && thread_level() < MPI_THREAD_SERIALIZED) {
    reject("only the thread that started MPI may use it; ask for MPI_THREAD_MULTIPLE");
  }
}

/// The processes of a communicator, of which it keeps a duplicate.
class MpiProcesses : public Processes {
 public:
  explicit MpiProcesses(MPI_Comm parent) : comm_(std::in_place, parent) {}

  int rank() const override { return comm_->rank(); }
  int size() const override { return comm_->size(); }
  void abandon() override { comm_->abandon(); }

  std::unique_ptr<Communicator> connect(std::function<void()> poll) override {
    require_usable_mpi();
    return connect_all(comm_->get(), std::move(poll));
  }

  std::unique_ptr<Communicator> connect_stage(Mesh mesh, std::function<void()> poll) override {
    require_usable_mpi();
    return connect_all(Subgroup(*comm_, mesh.stage_of(rank())).comm, std::move(poll));
  }

  std::unique_ptr<Ring> connect_ring(Mesh mesh, std::function<void()> poll) override {
    require_usable_mpi();
    const Subgroup alike(*comm_, mesh.leads(rank()) ? 0 : 1);
    return mesh.leads(rank()) ? make_mpi_ring(alike.comm, std::move(poll)) : nullptr;
  }

  std::unique_ptr<Lifeline> connect_lifeline() override {
    require_usable_mpi();
    const auto mpi = make_mpi_communicator(comm_->get(), [] {});
    if (auto region = share_region(*mpi, lifeline_region_bytes(size()))) {
      return make_shared_lifeline(std::move(region), rank());
    }
    if (std::ranges::min(all_gather(*mpi, thread_level())) < MPI_THREAD_MULTIPLE) return nullptr;
    return make_mpi_lifeline(comm_->get());
  }

  void check_thread_level(bool own_thread) const override {
    if (thread_level() < MPI_THREAD_FUNNELED) {
      reject(
          "MPI was started for one thread, and an engine computes on several; call "
          "MPI_Init_thread with {}",
          own_thread ? "MPI_THREAD_MULTIPLE" : "MPI_THREAD_FUNNELED");
    }
    if (own_thread && thread_level() < MPI_THREAD_MULTIPLE) {
      reject(
          "the engine's thread may call MPI while the host does, which needs "
          "MPI_THREAD_MULTIPLE; ask MPI_Init_thread for that, or set own_thread to false");
    }
  }

 protected:
  std::optional<OwnComm> comm_;
};

/// All the processes of a program that leaves MPI to us.
class LaunchedProcesses final : public MpiProcesses {
 public:
  LaunchedProcesses() : MpiProcesses(MPI_COMM_WORLD) {
    if (thread_level() < MPI_THREAD_SERIALIZED) {
      fail("this MPI library lacks MPI_THREAD_SERIALIZED; use one built with thread support");
    }
    if (size() != launched_process_count()) {
      reject(
          "the launcher started {} processes, but MPI sees {}; use the mpirun of the MPI that "
          "Lockstep was built with, or srun --mpi=pmix, or set LOCKSTEP_STANDALONE=1 to run this "
          "one alone",
          launched_process_count(), size());
    }
  }
  ~LaunchedProcesses() override {
    if (finalised()) return;
    // MPI_Finalize need not wait for the others, and the launcher ends the job as soon as one
    // process exits with an error: perhaps before rank 0 has said why, or answered its clients.
    constexpr double kSecondsAfterFailure = 2;
    const bool failed = comm_->abandoned();
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(comm_->get(), &barrier);
    const auto passed = [&] {
      int done = 0;
      return MPI_Test(&barrier, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
    };
    nap_until(passed, [&](double waited) { return !failed || waited < kSecondsAfterFailure; });
    if (failed) return;
    comm_.reset();
    MPI_Finalize();
  }

  /// Nobody else calls MPI.
  void check_thread_level(bool /*own_thread*/) const override {}
};

/// MPI would end the process on such a handle.
bool is_unknown(MPI_Comm comm) {
#ifdef MPICH
  // Its handles are integers, in which these bits give the kind of object.
  constexpr int kKind = 0x3c000000;
  return (comm & kKind) != (MPI_COMM_NULL & kKind);
#else
  // Open MPI turns a Fortran handle that it does not know into a null pointer.
  return comm == MPI_Comm();
#endif
}

std::unique_ptr<Processes> adopt(MPI_Comm comm) {
  if (comm == MPI_COMM_NULL || is_unknown(comm)) {
    reject("the communicator is null; only its members make a job of one");
  }
  int joins_groups = 0;
  check_mpi(MPI_Comm_test_inter(comm, &joins_groups), "MPI_Comm_test_inter");
  if (joins_groups)
    reject("this is an intercommunicator; pass what MPI_Intercomm_merge makes of it");
  return std::make_unique<MpiProcesses>(comm);
}

}  // namespace

std::unique_ptr<Processes> join_processes() {
  int started = 0;
  MPI_Initialized(&started);
  if (started) {
    reject(
        "MPI has already been started; share one Job::join, or use job_from_mpi in "
        "<lockstep/mpi.h>");
  }
#ifdef OPEN_MPI
  // It would end the process, with advice on how to build it.
  if (launched_without_pmi()) {
    reject(
        "the launcher announces {} tasks, but this process has no way to meet them; start the "
        "ranks "
        "with srun --mpi=pmix, or set LOCKSTEP_STANDALONE=1 to run this one alone",
        launched_process_count());
  }
#elif defined(MPICH)
  // With no such variable it finds its way through Slurm's own library, or else runs alone.
  if (std::getenv("PMI_FD") && launched_without_pmi()) {
    reject(
        "the launcher announces {} tasks, but this process lacks the socket in PMI_FD; have the "
        "launcher start it, or set LOCKSTEP_STANDALONE=1 to run this one alone",
        launched_process_count());
  }
  // Unless it was built with PMIx, it would end the process with a stack of its internals.
  std::string version(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  if (std::getenv("OMPI_COMM_WORLD_SIZE") && version.find("pmix") == std::string::npos) {
    reject(
        "Open MPI started this process, but Lockstep has MPICH; use the mpirun of the MPI that "
        "Lockstep was built with, or set LOCKSTEP_STANDALONE=1 to run this one alone");
  }
#endif
  int level = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  return std::make_unique<LaunchedProcesses>();
}

std::unique_ptr<Processes> adopt_processes(const void* comm, size_t bytes) {
  constexpr size_t kBytes = sizeof(MPI_Comm);  // NOLINT(bugprone-sizeof-expression): a handle.
  if (comm == nullptr) reject("the communicator's address is null");
  if (bytes != kBytes) {
    reject(
        "the communicator has {} bytes, but an MPI_Comm of Lockstep's MPI has {}; build "
        "Lockstep against the host's MPI",
        bytes, kBytes);
  }
  require_usable_mpi();
  return adopt(*static_cast<const MPI_Comm*>(comm));
}

std::unique_ptr<Processes> adopt_processes(int fortran_handle) {
  require_usable_mpi();
  return adopt(MPI_Comm_f2c(fortran_handle));
}

}  // namespace lockstep
