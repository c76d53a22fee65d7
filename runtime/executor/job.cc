#include "runtime/executor/job.h"

#include <lockstep/mpi.h>
#include <lockstep/rendezvous.h>

#include <cstdlib>
#include <utility>

#include "core/fail.h"
#include "parallel/world/meeting/meeting.h"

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

/// Without the blanks and line ends that a secret's file leaves round it.
std::string choose_token(const Rendezvous& rendezvous) {
  const char* variable = std::getenv("LOCKSTEP_JOB_TOKEN");
  std::string token = rendezvous.token.empty() && variable ? variable : rendezvous.token;
  constexpr const char* kBlanks = " \t\r\n";
  token.erase(token.find_last_not_of(kBlanks) + 1);
  return token.erase(0, token.find_first_not_of(kBlanks));
}

Meeting plan_meeting(const Rendezvous& given) {
  constexpr int kMostRanks = 4096;
  constexpr int kLastPort = 65535;
  constexpr double kDefaultSeconds = 600;
  if (given.world_size < 1 || given.world_size > kMostRanks) {
    reject("world_size is {}, but must be from 1 to {}", given.world_size, kMostRanks);
  }
  if (given.rank < 0 || given.rank >= given.world_size) {
    reject("the rank is {}, but must be from 0 to {}", given.rank, given.world_size - 1);
  }
  if (!given.nodes.empty() && std::ssize(given.nodes) != given.world_size) {
    reject("nodes has {} entries, but the job has {} ranks", given.nodes.size(), given.world_size);
  }
  if (given.master_port < 1 || given.master_port > kLastPort) {
    reject("--master-port is {}, but must be from 1 to {}", given.master_port, kLastPort);
  }
  if (!(given.timeout >= 0)) reject("the timeout is {}; give it in seconds", given.timeout);
  std::string host = given.master_addr;
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || (host.find_first_of(":/ ") != host.npos && !parse_endpoint(host, 0))) {
    reject("--master-addr is '{}', but must be the name or address of rank 0's host, with no port",
           given.master_addr);
  }
  Meeting meeting{.rank = given.rank,
                  .size = given.world_size,
                  .host = host,
                  .port = given.master_port,
                  .token = choose_token(given),
                  .timeout = given.timeout > 0 ? given.timeout : kDefaultSeconds,
                  .log = Logger(given.log),
                  .poll = given.poll,
                  .nodes = given.nodes};
  if (meeting.size > 1 && meeting.token.empty() && !meeting.is_local()) {
    reject(
        "{} is no loopback address, so the job needs a secret; set LOCKSTEP_JOB_TOKEN to the same "
        "value on every node, such as one from `openssl rand -hex 32`",
        host);
  }
  return meeting;
}

}  // namespace

std::shared_ptr<Job> join_job(const Rendezvous& rendezvous) {
  const Meeting meeting = plan_meeting(rendezvous);
  return std::make_shared<ProcessJob>(meeting.size > 1 ? meet_processes(meeting) : nullptr);
}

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
