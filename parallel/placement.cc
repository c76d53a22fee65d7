#include "parallel/placement.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <limits>

#include "parallel/agreement.h"

namespace lockstep {
namespace {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

/// A physical core goes by the number of its first hardware thread. We count cores, since a second
/// thread adds nothing to kernels that already fill the vector units.
int core_of(int cpu) {
  std::ifstream siblings("/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                         "/topology/thread_siblings_list");
  int first = 0;
  return siblings >> first ? std::clamp(first, 0, cpu) : cpu;
}

/// A '1' for each core that this thread may use.
std::string allowed_cores() {
  cpu_set_t set;
  CPU_ZERO(&set);
  if (sched_getaffinity(0, sizeof(set), &set) != 0) CPU_SET(0, &set);
  std::string cores(CPU_SETSIZE, '0');
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cores[core_of(cpu)] = '1';
  }
  return cores;
}

/// How many cores' worth of time a container allows.
double quota_in_cores() {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : std::numeric_limits<double>::infinity();
}

int physical_core_count() {
  const auto cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  int cores = 0;
  for (int cpu = 0; cpu < cpus; ++cpu) cores += core_of(cpu) == cpu;
  return cores;
}

}  // namespace

Placement find_placement(Communicator& host, Neighbours neighbours) {
  Placement placement{.host = host_name(), .local_ranks = 0, .allowed_cores = 0};
  const std::vector<std::string> hosts = all_gather(host, placement.host);
  const std::vector<std::string> masks = all_gather(host, allowed_cores());
  const std::vector<uint64_t> processes = all_gather(host, getpid());

  std::vector<int> users(CPU_SETSIZE);
  int threads = 0;  // The ranks in this process.
  for (int rank = 0; rank < host.size(); ++rank) {
    if (hosts[rank] != placement.host) continue;
    placement.local_rank += rank < host.rank();
    ++placement.local_ranks;
    threads += processes[rank] == processes[host.rank()];
    for (int core = 0; core < CPU_SETSIZE; ++core) users[core] += masks[rank][core] == '1';
  }
  const bool has_strangers = neighbours.count * threads > placement.local_ranks;
  placement.sharers = has_strangers ? neighbours.count * threads : placement.local_ranks;
  placement.seat = has_strangers ? neighbours.index * threads + placement.local_rank % threads
                                 : placement.local_rank;

  double share = 0;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (masks[host.rank()][core] != '1') continue;
    ++placement.allowed_cores;
    share += 1.0 / users[core];
  }
  share = std::min(share, quota_in_cores() / placement.sharers);
  if (has_strangers) share = std::min(share, 1.0 * physical_core_count() / placement.sharers);
  placement.fair_cores = std::max(1, static_cast<int>(share + 1e-6));
  const auto taken = static_cast<int>(CPU_SETSIZE - std::ranges::count(users, 0));
  placement.idle_cores = has_strangers ? 0 : std::max(0, physical_core_count() - taken);
  return placement;
}

}  // namespace lockstep
