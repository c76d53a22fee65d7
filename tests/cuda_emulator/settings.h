#pragma once

// What a test may set in the environment. Each is read when it is needed, so it may change.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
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

/// `LOCKSTEP_EMULATOR_ARCH`: such as 75 or 90 (the default), or a list, whose last entry serves the
/// remaining devices. It limits shared memory, and below 80 no kernel runs.
int compute_capability(int physical_device);

/// `LOCKSTEP_EMULATOR_TAKEN`: the device that another process has to itself.
bool is_taken(int physical_device);

/// `LOCKSTEP_EMULATOR_CAPTURE_FAILURE=DEVICE:N`: that device's captures take N operations in all,
/// and the next spoils its capture.
std::optional<int64_t> captured_before_failure(int physical_device);

/// `LOCKSTEP_EMULATOR_NO_ALGORITHM=N`: cuBLASLt's heuristic finds nothing for N rows or more.
bool has_algorithm(int64_t rows);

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

/// `LOCKSTEP_EMULATOR_PLANT=FAULT:PLACE[@DEVICE],...`: the fault of the first entry whose place
/// ends this one, or empty. See device/planted.h.
std::string_view planted_fault(std::string_view place, int physical_device);

/// `LOCKSTEP_EMULATOR_CUDNN`: the version of cuDNN, such as 91900. By default there is none.
size_t cudnn_version();

/// `LOCKSTEP_EMULATOR_NCCL_FAILURE=RANK:N`: that rank's link breaks after N operations.
std::optional<int64_t> operations_before_failure(int rank);

/// `LOCKSTEP_EMULATOR_NCCL_ABSENT=RANK`: that rank fails to join, and the others never learn of it.
bool fails_to_join(int rank);

/// `LOCKSTEP_EMULATOR_NCCL_SILENT=1`: those two report no error, and only hang.
bool breaks_silently();

/// `LOCKSTEP_EMULATOR_NCCL_VERSION`: such as 22105. The default is that of the header.
std::optional<int64_t> nccl_version();

}  // namespace lockstep::emulator
