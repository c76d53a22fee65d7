#include "parallel/world/placement.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "kernels/cpu/host.h"
#include "parallel/transport/agreement.h"

namespace lockstep {
namespace {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

Placement find_placement(Communicator& host, Neighbours neighbours) {
  Placement placement{.host = host_name(), .local_ranks = 0, .allowed_cores = 0};
  const std::vector<std::string> hosts = all_gather(host, placement.host);
  const std::vector<std::string> masks = all_gather(host, cpu::allowed_cores());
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
  if (has_strangers) share = std::min(share, 1.0 * cpu::physical_core_count() / placement.sharers);
  placement.fair_cores = cpu::threads_for(share, placement.sharers);
  const auto taken = static_cast<int>(CPU_SETSIZE - std::ranges::count(users, 0));
  placement.idle_cores = has_strangers ? 0 : std::max(0, cpu::physical_core_count() - taken);
  return placement;
}

}  // namespace lockstep
