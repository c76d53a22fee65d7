#include "runtime/executor/job.h"

#include <lockstep/mpi.h>

#include <cstdlib>
#include <utility>

namespace lockstep {
namespace {

class ProcessJob final : public Job {
 public:
  explicit ProcessJob(std::unique_ptr<Processes> processes, Neighbours neighbours = {})
      : processes_(std::move(processes)), neighbours_(neighbours) {}

  int rank() const override { return processes_ ? processes_->rank() : 0; }
  int size() const override { return processes_ ? processes_->size() : 1; }
  Processes* processes() const { return size() > 1 ? processes_.get() : nullptr; }
  Neighbours neighbours() const { return neighbours_; }

 private:
  std::unique_ptr<Processes> processes_;
  Neighbours neighbours_;
};

/// `lockstep serve -dp N` starts each of its replicas with LOCKSTEP_REPLICA=INDEX/N.
Neighbours fellow_replicas() {
  const char* place = std::getenv("LOCKSTEP_REPLICA");
  if (!place) return {};
  char* end = nullptr;
  const auto index = static_cast<int>(std::strtol(place, &end, 10));
  const auto count = *end == '/' ? static_cast<int>(std::strtol(end + 1, nullptr, 10)) : 0;
  return index >= 0 && index < count ? Neighbours{.count = count, .index = index} : Neighbours();
}

}  // namespace

Launch Launch::read() {
  return {.rank = launched_rank(),
          .size = launched_process_count(),
          .relays_output = launcher_relays_output()};
}

std::shared_ptr<Job> Job::join() {
  return std::make_shared<ProcessJob>(launched_process_count() > 1 ? join_processes() : nullptr,
                                      fellow_replicas());
}

std::shared_ptr<Job> job_from_mpi(const void* comm, size_t bytes) {
  return std::make_shared<ProcessJob>(adopt_processes(comm, bytes), launched_neighbours());
}

std::shared_ptr<Job> job_from_fortran(int handle) {
  return std::make_shared<ProcessJob>(adopt_processes(handle), launched_neighbours());
}

Processes* processes_of(const Job* job) {
  const auto* ours = dynamic_cast<const ProcessJob*>(job);
  return ours ? ours->processes() : nullptr;
}

Neighbours neighbours_of(const Job* job) {
  const auto* ours = dynamic_cast<const ProcessJob*>(job);
  return ours ? ours->neighbours() : Neighbours();
}

}  // namespace lockstep
