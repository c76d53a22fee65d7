#include "core/fail.h"
#include "parallel/world/processes.h"

namespace lockstep {

std::unique_ptr<Processes> join_processes() {
  reject(
      "a launcher started {} processes, but this build has no MPI; build with "
      "-DLOCKSTEP_MPI=ON, or set LOCKSTEP_STANDALONE=1 to run this one alone",
      launched_process_count());
}

std::unique_ptr<Processes> adopt_processes(const void* /*comm*/, size_t /*bytes*/) {
  reject("this build has no MPI, so it takes no communicator; build with -DLOCKSTEP_MPI=ON");
}

std::unique_ptr<Processes> adopt_processes(int /*fortran_handle*/) {
  return adopt_processes(nullptr, 0);
}

}  // namespace lockstep
