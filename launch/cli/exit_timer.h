#pragma once

#include <string>

namespace lockstep::cli {

/// Unless the process has ended in `seconds`, logs the error as this rank and exits with status 1.
/// The library never exits, and the main thread may be stuck in a rank, in MPI or on a terminal.
void exit_within(int seconds, int rank, std::string error);

}  // namespace lockstep::cli
