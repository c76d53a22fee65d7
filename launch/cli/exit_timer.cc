#include "launch/cli/exit_timer.h"

#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "launch/cli/console.h"

namespace lockstep::cli {

void exit_within(int seconds, int rank, std::string error) {
  std::thread([seconds, rank, error = std::move(error)] {
    std::this_thread::sleep_for(std::chrono::seconds(seconds));
    Console(rank).log(LogLevel::error, error);
    std::_Exit(1);
  }).detach();
}

}  // namespace lockstep::cli
