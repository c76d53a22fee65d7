#pragma once

#include <string>

#include "parallel/transport/communicator.h"
#include "parallel/world/processes.h"

namespace lockstep {

/// Where a rank runs, and whom it shares its host with.
struct Placement {
  std::string host;
  int local_rank = 0;
  int local_ranks = 1;
  int sharers = 1;        ///< The ranks on the host, with those of the neighbours' engines.
  int seat = 0;           ///< This rank's place among those.
  int allowed_cores = 1;  ///< Those that its affinity mask lets it use.
  int fair_cores = 1;     ///< Its share of them, given the other ranks and any cgroup quota.
  int idle_cores = 0;     ///< Cores of the host that no rank may use.
};

/// All ranks call this together. Neighbours that are not among them count as engines like this one.
Placement find_placement(Communicator& host, Neighbours neighbours = {});

}  // namespace lockstep
