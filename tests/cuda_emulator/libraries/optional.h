#pragma once

// The stand-ins that the module looks up by name. Each gives null for what it lacks.

#include <string_view>

namespace lockstep::emulator {

void* find_in_nccl(std::string_view name);
void* find_in_cudnn(std::string_view name);

}  // namespace lockstep::emulator
