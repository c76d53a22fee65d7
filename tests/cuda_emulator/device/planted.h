#pragma once

#include <functional>
#include <string_view>

#include "tests/cuda_emulator/device/device.h"

namespace lockstep::emulator {

/// Gives `work` the fault, if any, that `LOCKSTEP_EMULATOR_PLANT` has for the place that queues it:
/// a kernel's source file, or a library's function. Work that is wrong is `wrong_work`.
std::function<void()> with_planted_fault(
    std::string_view place, Device& device, std::function<void()> work,
    std::function<void()> wrong_work = [] {});

}  // namespace lockstep::emulator
