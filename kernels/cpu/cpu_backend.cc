#include "kernels/cpu/cpu_backend.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/expert_kernels.h"
#include "kernels/latent_kernels.h"
#include "kernels/lora_kernels.h"
#include "kernels/state_kernels.h"

namespace lockstep {
namespace cpu {
namespace {

constexpr size_t kMostSpareBytes = size_t{4} << 30;

/// All work is done when its call returns, so an event is only a time.
class HostEvent final : public Event {
 public:
  void record() override { time_ = std::chrono::steady_clock::now(); }
  void wait(const std::function<void()>& /*poll*/) override {}
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const HostEvent&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_;
};

void copy_bytes(const void* from, void* to, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const CpuOptions& options, const InstructionSet& set)
      : context_(options.threads, set),
        kernels_(*set.kernels),
        traits_{.description = fmt::format("cpu ({}, {} thread{})", set.title, options.threads,
                                           options.threads == 1 ? "" : "s"),
                .weight_type = options.weight_type,
                .cache_type = options.weight_type,
                .rounds_matmul_inputs =
                    set.rounds_matmul_inputs && options.weight_type == DType::bfloat16,
                .packs_cache = true,
                .instruction_set = std::string(set.name),
                .key_panel = kKeyPanel} {}

  const BackendTraits& traits() const override { return traits_; }

  Buffer allocate(size_t bytes, Memory kind) override { return cpu::allocate(bytes, kind); }
  void upload(const void* host, void* device, size_t bytes) override {
    copy_bytes(host, device, bytes);
  }
  void download(const void* device, void* host, size_t bytes) override {
    copy_bytes(device, host, bytes);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<HostEvent>(); }
  size_t spare_bytes(double utilization) override {
    // The pool is mapped whole. Stacks, heaps and scratch that come later need addresses too.
    const size_t room = std::min(available_memory(), mappable_memory() / 2);
    const double share = static_cast<double>(room) * utilization;
    return std::min(static_cast<size_t>(share), kMostSpareBytes);
  }

  void trim() override {
    context_.weights = {};
    context_.workspace = {};
#ifdef __GLIBC__
    malloc_trim(0);  // Small buffers come from the heap.
#endif
  }

  std::unique_ptr<Matrix> pack(const MatrixSource& source) override {
    return kernels_.pack(context_, source, traits_.weight_type);
  }

  void embed(const EmbedArgs& args) override { kernels_.embed(context_, args); }
  void add_norm(const AddNormArgs& args) override { kernels_.add_norm(context_, args); }
  void matmul(const MatmulArgs& args) override { kernels_.matmul(context_, args); }
  void activate(const ActivateArgs& args) override { kernels_.activate(context_, args); }
  void rotary_angles(const RotaryAnglesArgs& args) override {
    kernels_.rotary_angles(context_, args);
  }
  void mean_squares(const MeanSquaresArgs& args) override { kernels_.mean_squares(context_, args); }
  void rotate_and_cache(const RotateAndCacheArgs& args) override {
    kernels_.rotate_and_cache(context_, args);
  }
  void attend(const AttendArgs& args) override { kernels_.attend(context_, args); }
  void sample(const SampleArgs& args) override { kernels_.sample(context_, args); }

  void copy_rows(const CopyRowsArgs& args) override {
    for (int row = 0; row < args.count; ++row) {
      const size_t source = args.index != nullptr ? args.index[row] : row;
      copy_bytes(static_cast<const std::byte*>(args.from) + source * args.from_pitch,
                 static_cast<std::byte*>(args.to) + row * args.to_pitch, args.bytes);
    }
  }

  void copy_blocks(const CopyBlocksArgs& args) override {
    context_.pool.run(args.layers * args.count, [&](int task, int /*thread*/) {
      const BlockCopy& copy = args.copies[task % args.count];
      std::byte* layer = static_cast<std::byte*>(args.pool) +
                         args.block_bytes * args.num_blocks * (task / args.count);
      copy_bytes(layer + copy.from * args.block_bytes, layer + copy.to * args.block_bytes,
                 args.block_bytes);
    });
  }

  ExpertKernels& experts() override { return *experts_; }
  StateKernels& states() override { return *states_; }
  LatentKernels& latents() override { return *latents_; }
  LoraKernels* loras() override { return loras_.get(); }

  DeviceLimits measure_limits(const std::function<void()>& together) override {
    return kernels_.measure_limits(context_, together);
  }

 private:
  Context context_;
  const KernelTable& kernels_;
  BackendTraits traits_;
  std::unique_ptr<ExpertKernels> experts_ = kernels_.make_expert_kernels(context_);
  std::unique_ptr<StateKernels> states_ = kernels_.make_state_kernels(context_);
  std::unique_ptr<LatentKernels> latents_ = kernels_.make_latent_kernels(context_);
  std::unique_ptr<LoraKernels> loras_ = kernels_.make_lora_kernels(context_);
};

}  // namespace

Context::Context(int threads, const InstructionSet& set)
    : pool(threads),
      core_cache_bytes(cpu::core_cache_bytes()),
      has_bfloat16_dot(set.has_bfloat16_dot),
      has_vnni(set.has_vnni),
      rounds_matmul_inputs(set.rounds_matmul_inputs),
      has_amx(set.has_amx) {}

}  // namespace cpu

std::unique_ptr<Backend> make_cpu_backend(const CpuOptions& options) {
  if (options.threads < 1) {
    reject_field("threads", "the thread count is {}; it must be at least 1", options.threads);
  }
  const DType type = options.weight_type;
  if (type != DType::float32 && type != DType::float16 && type != DType::bfloat16) {
    reject("CPU weights cannot be {}; use bfloat16, float16 or float32", name_of(type));
  }
  cpu::InstructionSet set = cpu::choose_instruction_set(options.instruction_set, type);
  set.has_vnni &= options.vnni;
  return std::make_unique<cpu::CpuBackend>(options, set);
}

std::vector<std::string> usable_instruction_sets(DType weight_type) {
  cpu::InstructionSet own = cpu::choose_instruction_set({}, weight_type);
  // Rounding concerns only bfloat16 weights.
  if (own.rounds_matmul_inputs && weight_type != DType::bfloat16) own.name = "avx512";
  return cpu::instruction_sets_from(own, cpu::this_chip());
}

}  // namespace lockstep
