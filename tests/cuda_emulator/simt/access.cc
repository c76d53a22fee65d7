// Checks every load and store of a kernel. The compiler's address and alignment sanitizers put in
// the calls, and this file answers them in place of their libraries.

#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/simt/multiprocessor.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the linker and the compiler choose these names.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start, __bss_start;
// NOLINTEND(bugprone-reserved-identifier)

namespace lockstep::emulator {
namespace {

const char* name_of(Access kind) {
  return kind == Access::read ? "read" : kind == Access::write ? "write" : "atomic update";
}

std::string describe_race(const RaceDetector::Conflict& earlier, Access kind, int thread,
                          Site last_wait) {
  const std::string other = earlier.other_block ? "another block"
                            : earlier.thread    ? fmt::format("thread {}", *earlier.thread)
                                                : "other threads";
  return fmt::format("no barrier separates a {} by {} from a {} by thread {} (last wait: {}:{})",
                     name_of(earlier.kind), other, name_of(kind), thread, last_wait.file_name(),
                     last_wait.line());
}

/// Where the compiler keeps a kernel's constants.
bool in_this_binary(const void* address) {
  return AddressRange{&__ehdr_start, AddressRange{&__ehdr_start}.offset_of(&__bss_start)}.contains(
      address);
}

}  // namespace

void Multiprocessor::check_access(const void* address, size_t bytes, Access kind) {
  if (stacks_.range().contains(address)) return;
  if (in_shared_memory(address)) return check_shared_access(thread_->id, address, bytes, kind);
  const int owner = memory_.owner(address);
  if (owner == launch_->device || owner == kPinned) {
    const void* last = static_cast<const std::byte*>(address) + bytes - 1;
    if (memory_.usable(address) && memory_.usable(last)) {
      // Kernels write to the host only to raise flags, where any writer may win.
      if (owner != kPinned) check_global_race(address, bytes, kind);
      return;
    }
  } else if (kind == Access::read) {
    const AddressRange parameters{launch_->parameters.data(), launch_->parameters.size()};
    if (parameters.contains(address) || in_this_binary(address)) return;
  }
  fault(cudaErrorIllegalAddress, [=, this] {
    return fmt::format("illegal {} on device {} of {}", name_of(kind), launch_->device,
                       memory_.describe(address, bytes));
  });
}

void Multiprocessor::check_lane_access(int lane, const void* address, size_t bytes, Access kind) {
  check_shared_access(thread_->id / kWarpSize * kWarpSize + lane, address, bytes, kind);
}

[[gnu::noinline]] void Multiprocessor::check_shared_access(int thread, const void* address,
                                                           size_t bytes, Access kind) {
  const size_t offset = AddressRange{shared_memory()}.offset_of(address);
  if (offset > launch_->shared_bytes || bytes > launch_->shared_bytes - offset) {
    fault(cudaErrorIllegalAddress, [&] {
      return fmt::format("illegal {} of {} bytes at offset {} of {} bytes of shared memory",
                         name_of(kind), bytes, static_cast<ptrdiff_t>(offset),
                         launch_->shared_bytes);
    });
  }
  if (traffic_ && kind == Access::atomic) traffic_->note_shared_atomic();
  if (const auto earlier = races_.note_shared(thread, kind, offset, bytes)) {
    fault(cudaErrorLaunchFailure, [&] {
      return fmt::format("race at offset {} of shared memory: {}", offset,
                         describe_race(*earlier, kind, thread, thread_->site));
    });
  }
}

[[gnu::noinline]] void Multiprocessor::check_global_race(const void* address, size_t bytes,
                                                         Access kind) {
  if (traffic_) traffic_->note(address, bytes, kind);
  if (const auto earlier = races_.note_global(thread_->id, kind, address)) {
    fault(cudaErrorLaunchFailure, [&] {
      return fmt::format("race on {}: {}", memory_.describe(address, bytes),
                         describe_race(*earlier, kind, thread_->id, thread_->site));
    });
  }
}

void check_access(const void* address, size_t bytes, Access kind) {
  Multiprocessor* kernel = Multiprocessor::running();
  if (kernel != nullptr && bytes > 0) kernel->check_access(address, bytes, kind);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses these names.
extern "C" {

#define LOCKSTEP_ACCESS_HOOKS(bytes)                                   \
  [[gnu::flatten]] void __asan_load##bytes##_noabort(void* address) {  \
    check_access(address, bytes, Access::read);                        \
  }                                                                    \
  [[gnu::flatten]] void __asan_store##bytes##_noabort(void* address) { \
    check_access(address, bytes, Access::write);                       \
  }
LOCKSTEP_ACCESS_HOOKS(1)
LOCKSTEP_ACCESS_HOOKS(2)
LOCKSTEP_ACCESS_HOOKS(4)
LOCKSTEP_ACCESS_HOOKS(8)
LOCKSTEP_ACCESS_HOOKS(16)

void __asan_loadN_noabort(void* address, size_t bytes) {
  check_access(address, bytes, Access::read);
}
void __asan_storeN_noabort(void* address, size_t bytes) {
  check_access(address, bytes, Access::write);
}
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}

/// The compiler's record of a dereference.
struct AlignmentCheck {
  const char* file;
  uint32_t line;
  uint32_t column;
  const void* type;
  uint8_t log2_alignment;
};

void __ubsan_handle_type_mismatch_v1_abort(void* data, void* address) {
  const auto& check = *static_cast<const AlignmentCheck*>(data);
  const auto reason = [&] {
    return fmt::format("misaligned access at {}:{}: {} is not a multiple of {}", check.file,
                       check.line, address, 1 << check.log2_alignment);
  };
  if (Multiprocessor* kernel = Multiprocessor::running()) {
    kernel->fault(cudaErrorMisalignedAddress, reason);
  }
  report("host code", reason());
  std::abort();
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace lockstep::emulator
