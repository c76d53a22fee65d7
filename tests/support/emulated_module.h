#pragma once

#include <cstdlib>
#include <filesystem>

namespace lockstep {

/// Has the device "cuda" mean the emulator. False if the build has none.
inline bool use_emulated_module() {
  const auto build = std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
  const auto module = build / "lib" / "liblockstep_cuda_emulated.so";
  setenv("LOCKSTEP_GPU_CHECK", "0", 1);  // It has tests of its own.
  return std::filesystem::exists(module) && setenv("LOCKSTEP_CUDA_MODULE", module.c_str(), 1) == 0;
}

}  // namespace lockstep
