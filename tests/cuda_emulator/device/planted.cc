#include "tests/cuda_emulator/device/planted.h"

#include <unistd.h>

#include <csignal>
#include <utility>

#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {

std::function<void()> with_planted_fault(std::string_view place, Device& device,
                                         std::function<void()> work,
                                         std::function<void()> wrong_work) {
  const std::string_view fault = planted_fault(place, device.physical_index());
  if (fault.empty()) return work;
  if (fault == "wrong") return wrong_work;
  if (fault == "trap") return [] { refuse(cudaErrorIllegalInstruction, "a planted trap"); };
  if (fault == "crash") return [] { std::raise(SIGABRT); };
  if (fault == "hang") {
    return [] {
      for (;;) pause();
    };
  }
  require(fault == "slow", cudaErrorInvalidValue, "there is no fault \"{}\" to plant", fault);
  return [work = std::move(work), &device] {
    work();
    device.tick();
  };
}

}  // namespace lockstep::emulator
