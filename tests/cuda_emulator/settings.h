#pragma once

// What a test may set in the environment. Each is read when it is needed, so it may change.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::emulator {

inline constexpr int kMaxDevices = 8;

/// The order in which blocks, warps and lanes take their turns.
enum class Order { forward, reverse };

/// `LOCKSTEP_EMULATOR_ORDER`: `forward` or `reverse`. By default it varies from launch to launch,
/// in the same way on every run.
Order launch_order(uint64_t launch);

/// The physical index of each device: those of `LOCKSTEP_EMULATOR_DEVICES` (default 8) that
/// `CUDA_VISIBLE_DEVICES` lists.
std::vector<int> visible_devices();

/// `LOCKSTEP_EMULATOR_MEMORY`: each device's bytes. The default is 1 GiB.
size_t device_memory_bytes();

/// `LOCKSTEP_EMULATOR_ARCH`: 80, 86, 89 or 90 (the default). It limits shared memory.
int compute_capability();

/// `LOCKSTEP_EMULATOR_MULTIPROCESSORS`: what a device reports. The default of 8 lets small batches
/// fall on either side of filling the chip.
int multiprocessor_count();

struct SourceLine {
  std::string file;
  uint32_t line = 0;
};

/// `LOCKSTEP_EMULATOR_DROP=FILE:LINE` plants a fault: the barrier, fence or wait for copies on
/// that line does nothing, as if it were deleted.
SourceLine dropped_wait();

/// `LOCKSTEP_EMULATOR_NCCL_FAILURE=RANK:N`: that rank's link breaks after N operations.
std::optional<int64_t> operations_before_failure(int rank);

/// `LOCKSTEP_EMULATOR_NCCL_SILENT=1`: that break reports no error, and only hangs.
bool breaks_silently();

}  // namespace lockstep::emulator
