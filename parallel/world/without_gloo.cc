#include "core/fail.h"
#include "parallel/world/processes.h"

namespace lockstep {

std::unique_ptr<Processes> meet_processes(const Meeting& /*meeting*/) {
  reject(
      "this build has no Gloo, which a job without MPI needs; install libgloo-dev and build with "
      "-DLOCKSTEP_GLOO=ON");
}

}  // namespace lockstep
