#include "tests/cuda_emulator/simt/multiprocessor.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "core/arithmetic.h"
#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/simt/signals.h"
#include "tests/cuda_emulator/trace.h"

namespace lockstep::emulator {
namespace {

uint3 unflatten(uint64_t index, dim3 shape) {
  return {static_cast<unsigned>(index % shape.x), static_cast<unsigned>(index / shape.x % shape.y),
          static_cast<unsigned>(index / shape.x / shape.y)};
}

uint64_t volume(dim3 shape) { return uint64_t{shape.x} * shape.y * shape.z; }

std::string to_string(Site site) { return fmt::format("{}:{}", site.file_name(), site.line()); }

bool same_site(Site a, Site b) {
  return a.line() == b.line() &&
         (a.file_name() == b.file_name() || std::strcmp(a.file_name(), b.file_name()) == 0);
}

}  // namespace

Multiprocessor::Multiprocessor()
    : stacks_(kMaxBlockThreads * kStackBytes, PROT_NONE),
      shared_(2 * kSharedMargin, PROT_READ | PROT_WRITE),
      signal_stack_(2 * kPageBytes, PROT_READ | PROT_WRITE),
      threads_(kMaxBlockThreads) {
  trap_kernel_signals(signal_stack_);
}

void Multiprocessor::run(const Launch& launch, Order order) {
  static thread_local Multiprocessor self;
  self.launch_ = &launch;
  self.reverse_ = order == Order::reverse;
  self.status_ = cudaSuccess;
  self.races_.start_launch();
  if (tracing()) self.traffic_.emplace();
  self.prepare_threads(static_cast<int>(volume(launch.block)));
  const uint64_t blocks = volume(launch.grid);
  for (uint64_t i = 0; i < blocks; ++i) {
    self.block_index_ = unflatten(self.reverse_ ? blocks - 1 - i : i, launch.grid);
    self.run_block();
    if (self.status_ == cudaSuccess) continue;
    refuse(self.status_, "{}\n  in thread {} of block ({}, {}, {}), launched at {} by {}",
           self.fault_reason_, self.thread_->id, self.block_index_.x, self.block_index_.y,
           self.block_index_.z, to_string(launch.kernel.launched_at),
           launch.kernel.launched_at.function_name());
  }
  if (tracing()) self.trace_launch();
}

// A kernel has no name at run time, so the trace gives its place in the module's file.
void Multiprocessor::trace_launch() const {
  Dl_info module{};
  dladdr(launch_->kernel.entry, &module);
  trace_work(launch_->device, "kernel", traffic_->moved_bytes(),
             fmt::format(R"(, "least": {}, "shared_atomics": {}, "entry": {}, "blocks": {})"
                         R"(, "threads": {}, "shared": {})",
                         traffic_->least_bytes(), traffic_->shared_atomics(),
                         AddressRange{module.dli_fbase}.offset_of(launch_->kernel.entry),
                         volume(launch_->grid), thread_count_, launch_->shared_bytes));
}

void Multiprocessor::prepare_threads(int count) {
  thread_count_ = count;
  for (int id = 0; id < count; ++id) {
    std::byte* stack = stacks_.data() + id * kStackBytes + kPageBytes;
    if (id == usable_stacks_) {
      map_memory(stack, kStackBytes - kPageBytes, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
      ++usable_stacks_;
    }
    threads_[id].id = id;
    threads_[id].index = unflatten(id, launch_->block);
    // Staggered, or every lane's frame would fall in the same few cache sets.
    const size_t stagger = static_cast<size_t>(id % kWarpSize) * 1152;
    threads_[id].fiber.start<thread_main>(stack, kStackBytes - kPageBytes - stagger);
  }
  warps_.assign(ceil_div(count, kWarpSize), Warp{.lanes = kFullWarp});
  warps_.back().lanes >>= round_up(count, kWarpSize) - count;
}

void Multiprocessor::run_block() {
  std::memset(shared_memory(), kPoison, launch_->shared_bytes);
  races_.start_block(launch_->shared_bytes);
  if (traffic_) traffic_->start_stretch();
  for (Warp& warp : warps_) warp.runnable = warp.lanes;
  for (Thread& thread : std::span(threads_).first(thread_count_)) {
    thread.exited = false;
    thread.site = {};
    thread.copies.clear();
  }
  barrier_ = {};
  exited_count_ = 0;
  thread_ = next_thread();
  running_ = this;
  host_.switch_to(thread_->fiber);
  running_ = nullptr;
}

/// A fiber plays the same thread in each block of a launch.
void Multiprocessor::thread_main() {
  Multiprocessor& self = *running_;
  const Launch& launch = *self.launch_;
  for (;;) {
    launch.kernel.call(launch.kernel.entry, launch.parameters.data());
    self.thread_->exited = true;
    if (++self.exited_count_ == self.thread_count_) {
      self.thread_->fiber.switch_to(self.host_);
    } else {
      self.yield();
    }
  }
}

/// Takes the first runnable lane of the first warp that has one. Only a block barrier makes an
/// earlier warp runnable, so a warp keeps its turn until then.
inline Multiprocessor::Thread* Multiprocessor::next_thread() {
  const int count = static_cast<int>(warps_.size());
  for (int i = 0; i < count; ++i) {
    const int warp = reverse_ ? count - 1 - i : i;
    uint32_t& runnable = warps_[warp].runnable;
    if (runnable == 0) continue;
    const int lane = reverse_ ? kWarpSize - 1 - std::countl_zero(runnable)  //
                              : std::countr_zero(runnable);
    runnable &= ~(1U << lane);
    return &threads_[warp * kWarpSize + lane];
  }
  return nullptr;
}

inline void Multiprocessor::yield() {
  Thread* const from = thread_;
  Thread* const to = next_thread();
  if (to == nullptr) fault_on_deadlock();
  thread_ = to;
  if (to != from) from->fiber.switch_to(to->fiber);
}

int Multiprocessor::sync_block(bool predicate, Site site) {
  thread_->site = site;
  thread_->mask = 0;
  if (barrier_.arrived++ == 0) barrier_.first = thread_;
  if (!same_site(site, barrier_.first->site)) {
    fault(cudaErrorLaunchFailure, [&] {
      return fmt::format("divergent barrier at {}, while thread {} waits at {}", to_string(site),
                         barrier_.first->id, to_string(barrier_.first->site));
    });
  }
  barrier_.votes += predicate ? 1 : 0;
  if (barrier_.arrived == thread_count_) {
    barrier_ = {.result = barrier_.votes};
    races_.block_barrier();
    if (traffic_) traffic_->start_stretch();
    for (Warp& warp : warps_) warp.runnable = warp.lanes;
  }
  yield();
  return barrier_.result;
}

void Multiprocessor::converge(uint32_t mask, Site site, void* operands,
                              WarpInstruction instruction) {
  const int lane = thread_->id % kWarpSize;
  Warp& warp = warps_[thread_->id / kWarpSize];
  mask &= warp.lanes;
  if ((mask >> lane & 1) == 0) {
    fault(cudaErrorLaunchFailure, [&] {
      return fmt::format("the mask {:#x} at {} leaves out its own lane", mask, to_string(site));
    });
  }
  thread_->site = site;
  thread_->mask = mask;
  warp.operands[lane] = operands;
  warp.converging |= 1U << lane;
  if ((warp.converging & mask) == mask) {
    for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
      const Thread& other = threads_[thread_->id - lane + std::countr_zero(rest)];
      if (other.mask == mask && same_site(other.site, site)) continue;
      fault(cudaErrorLaunchFailure, [&] {
        return fmt::format(
            "divergent warp at {} with the mask {:#x}, while thread {} waits at {} "
            "with the mask {:#x}",
            to_string(site), mask, other.id, to_string(other.site), other.mask);
      });
    }
    instruction(warp.operands.data(), mask);
    warp.converging &= ~mask;
    warp.runnable |= mask;
  }
  yield();
}

void Multiprocessor::fault_on_deadlock() {
  const auto all = std::span(threads_).first(thread_count_);
  // A warp that is stuck keeps its lanes from any barrier, so it is the one to blame.
  auto stuck = std::ranges::find_if(all, [](const Thread& t) { return !t.exited && t.mask != 0; });
  if (stuck == all.end()) stuck = std::ranges::find(all, false, &Thread::exited);
  const auto absent = std::ranges::find_if(all, [&](const Thread& other) {
    const bool needed = stuck->mask == 0 || (other.id / kWarpSize == stuck->id / kWarpSize &&
                                             (stuck->mask >> other.id % kWarpSize & 1) != 0);
    return needed && (other.exited || other.mask != stuck->mask);
  });
  fault(cudaErrorLaunchFailure, [&] {
    return fmt::format("divergent {} at {}: thread {} waits there, but thread {} {}",
                       stuck->mask == 0 ? "barrier" : "warp", to_string(stuck->site), stuck->id,
                       absent->id,
                       absent->exited ? "has returned" : "waits at " + to_string(absent->site));
  });
}

}  // namespace lockstep::emulator
