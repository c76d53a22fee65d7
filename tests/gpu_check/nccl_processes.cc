// Checks the collectives among processes, also in a graph, on a machine that may have no MPI.
//
//     nccl_processes RANKS
//
// Where ranks must share a GPU, each tells NCCL that it is on a host of its own, and they talk over
// the loopback interface. If NCCL refuses that, the exit status is 77.

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "parallel/transport/agreement.h"
#include "parallel/transport/device_module.h"
#include "parallel/transport/shared_memory.h"
#include "runtime/inspect/collective_checks.h"

namespace lockstep {
namespace {

constexpr int kRefused = 77;

void pose_as_host(int rank) {
  setenv("NCCL_HOSTID", fmt::format("lockstep-{}", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_MNNVL_ENABLE", "0", 1);
}

int check(Communicator& host) {
  const DeviceModule& module = load_cuda_module();
  const std::vector<int> gpus = usable_gpus(module);
  const bool shared = std::ssize(gpus) < host.size();
  if (shared) pose_as_host(host.rank());
  const auto backend = module.make_backend({.device = gpus[host.rank() % gpus.size()]});
  const auto devices = module.make_communicator(*backend, host);
  try {
    join(*devices, host, std::chrono::seconds(40));
  } catch (const AgreedError& error) {
    if (host.rank() == 0) fmt::print("{}\n", error.what());
    return shared ? kRefused : 1;
  }
  int status = 0;
  for (const CheckResult& result : check_collectives({*backend, *devices})) {
    if (!result.passed()) {
      fmt::print("{}: FAILED on rank {}: {}\n", result.name, host.rank(), result.failure);
      status = 1;
    } else if (host.rank() == 0) {
      fmt::print("{}\n", result.name);
    }
  }
  return status;
}

int run_rank(const std::shared_ptr<void>& region, int rank, int ranks) {
  const auto host = make_shared_memory_communicator(region, rank, ranks, [] {});
  try {
    return check(*host);
  } catch (const std::exception& error) {
    host->abort(fmt::format("rank {} has failed", rank));
    fmt::print(stderr, "rank {}: {}\n", rank, error.what());
    return 1;
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const int ranks = argc == 2 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0;
  const size_t bytes = lockstep::shared_region_bytes(std::max(ranks, 1));
  const int file = memfd_create("ranks", 0);
  const auto region =
      ftruncate(file, bytes) == 0 ? lockstep::map_shared_region(file, bytes) : nullptr;
  if (ranks < 2 || !region) {
    std::fputs("nccl_processes needs a number of ranks from 2, and shared memory\n", stderr);
    return 1;
  }
  // CUDA does not survive a fork, so only the children use it.
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t child = fork();
    if (child == 0) return lockstep::run_rank(region, rank, ranks);
    if (child < 0) return 1;
  }
  int worst = 0;
  for (int status = 0; wait(&status) > 0;) {
    if (worst != 1 && status != 0) worst = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
  }
  return worst;
}
