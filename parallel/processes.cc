#include "parallel/processes.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

namespace lockstep {
namespace {

/// The number that the first of these variables to be set starts with, and at least `least`.
int announced(std::initializer_list<const char*> names, int least) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) {
      return std::max(least, static_cast<int>(std::strtol(value, nullptr, 10)));
    }
  }
  return least;
}

}  // namespace

int launched_process_count() {
  // SLURM_NTASKS would not do: a batch script has it too, and is not one of the tasks.
  return announced({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}, 1);
}

Neighbours launched_neighbours() {
  // Slurm's is a list, such as "4(x2),3", of which the first node's count is near enough.
  return {
      .count = announced(
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"}, 1),
      .index = announced({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}, 0)};
}

}  // namespace lockstep
