#pragma once

// The twin of kernels/cuda/optional_library.h. It finds stand-ins, and never a real library.

#include "tests/cuda_emulator/libraries/optional.h"

namespace lockstep::cuda {

inline void* find_function(const char* library, const char* name) {
  return std::string_view(library).starts_with("libnccl") ? emulator::find_in_nccl(name)
                                                          : emulator::find_in_cudnn(name);
}

}  // namespace lockstep::cuda
