#pragma once

#include <driver_types.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "tests/cuda_emulator/device/memory.h"
#include "tests/cuda_emulator/mapping.h"
#include "tests/cuda_emulator/settings.h"
#include "tests/cuda_emulator/simt/fiber.h"
#include "tests/cuda_emulator/simt/kernel.h"
#include "tests/cuda_emulator/simt/race_detector.h"
#include "tests/cuda_emulator/simt/traffic.h"

namespace lockstep::emulator {

struct Launch {
  Kernel kernel;
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  std::vector<std::byte> parameters;
  int device = 0;
  SourceLine dropped_wait;
};

/// A `cp.async` that its thread has not yet waited for.
struct PendingCopy {
  void* shared;
  const void* global;  ///< Null for zeros.
  int group;
};

/// Runs kernels on the calling host thread, a block at a time, with a fiber for each thread. A lane
/// runs until it needs its warp, and a warp until it needs its block, so each is as far ahead of
/// the others as the kernel allows.
class Multiprocessor {
 public:
  struct Thread {
    Fiber fiber;
    int id = 0;
    uint3 index{};
    Site site;          ///< Where it last waited.
    uint32_t mask = 0;  ///< The lanes that it waits for, or 0 for the block.
    bool exited = false;
    int committed_groups = 0;
    std::vector<PendingCopy> copies;
  };

  /// Carries out an instruction for all lanes in `mask`, given each one's operands.
  using WarpInstruction = void (*)(void* const* operands, uint32_t mask);

  /// Throws a `Failure<cudaError_t>` if the kernel faults.
  static void run(const Launch& launch, Order order);
  /// Null except inside a kernel.
  static Multiprocessor* running() { return running_; }

  const Launch& launch() const { return *launch_; }
  uint3 block_index() const { return block_index_; }
  Thread& thread() const { return *thread_; }
  std::byte* shared_memory() const { return shared_.data() + kSharedMargin; }
  bool in_shared_memory(const void* address) const { return shared_.range().contains(address); }

  int sync_block(bool predicate, Site site);
  /// Waits for the lanes in `mask`. The last to arrive carries out the instruction.
  void converge(uint32_t mask, Site site, void* operands, WarpInstruction instruction);
  /// Orders the running warp's accesses to shared memory so far before its later ones.
  void fence_warp() { races_.warp_barrier(thread_->id / kWarpSize); }

  void fence_device() { races_.device_fence(thread_->id); }

  void check_access(const void* address, size_t bytes, Access kind);
  /// Checks an access to shared memory that an instruction makes for another lane of this warp.
  void check_lane_access(int lane, const void* address, size_t bytes, Access kind);
  /// Abandons the kernel. `reason` is called with checks off, since the linker may have given it
  /// a kernel file's copy of some library function.
  template <typename Reason>
  [[noreturn, gnu::noinline, gnu::cold]] void fault(cudaError_t status, Reason reason) {
    running_ = nullptr;
    status_ = status;
    fault_reason_ = reason();
    thread_->fiber.switch_to(host_);
    __builtin_unreachable();
  }

 private:
  static constexpr size_t kStackBytes = 3 * kPageBytes;  ///< The lowest page is a guard.
  /// Accesses this close to shared memory are reported as missing it.
  static constexpr size_t kSharedMargin = size_t{1} << 20;

  struct Warp {
    uint32_t lanes = 0;  ///< Those that exist.
    uint32_t runnable = 0;
    uint32_t converging = 0;
    std::array<void*, kWarpSize> operands{};
  };

  Multiprocessor();
  static void thread_main();
  void prepare_threads(int count);
  void run_block();
  void trace_launch() const;
  Thread* next_thread();
  void yield();
  [[noreturn]] void fault_on_deadlock();
  void check_global_race(const void* address, size_t bytes, Access kind);
  void check_shared_access(int thread, const void* address, size_t bytes, Access kind);

  static inline thread_local Multiprocessor* running_ = nullptr;

  const AddressSpace& memory_ = AddressSpace::instance();
  Mapping stacks_;
  Mapping shared_;
  Mapping signal_stack_;
  int usable_stacks_ = 0;
  RaceDetector races_;
  std::optional<Traffic> traffic_;  ///< Only while tracing.

  const Launch* launch_ = nullptr;
  bool reverse_ = false;
  uint3 block_index_{};
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  int thread_count_ = 0;
  int exited_count_ = 0;
  Thread* thread_ = nullptr;
  Fiber host_;

  struct {
    int arrived = 0;
    int votes = 0;
    int result = 0;
    const Thread* first = nullptr;
  } barrier_;

  cudaError_t status_ = cudaSuccess;
  std::string fault_reason_;
};

}  // namespace lockstep::emulator
