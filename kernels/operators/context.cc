#include "core/fail.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/operator_device.h"
#include "kernels/cuda/module.h"
#include "kernels/operators/call.h"

namespace lockstep {
namespace {

constexpr int kMaxThreads = 4096;

}  // namespace

OperatorContext OperatorContext::cpu(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    reject_field("threads", "threads is {}, but must be from 1 to {}, or 0 for every core", threads,
                 kMaxThreads);
  }
  if (threads == 0) threads = cpu::default_threads();
  return OperatorContext(
      std::make_unique<State>(State{make_cpu_operator_device(threads), kHostDevice}));
}

OperatorContext OperatorContext::cuda(int device, void* stream) {
  const KernelModule& module = load_cuda_kernels();
  if (const auto count = std::ssize(module.devices()); device < 0 || device >= count) {
    reject_field("device", "device is {}, but this process sees GPUs 0 to {}", device, count - 1);
  }
  OperatorContext context(
      std::make_unique<State>(State{module.make_operator_device(device), device}));
  context.set_stream(stream);
  return context;
}

OperatorContext::OperatorContext(std::unique_ptr<State> state) : state_(std::move(state)) {}
OperatorContext::OperatorContext(OperatorContext&&) noexcept = default;
OperatorContext& OperatorContext::operator=(OperatorContext&&) noexcept = default;
OperatorContext::~OperatorContext() = default;

void OperatorContext::set_stream(void* stream) { state_->kernels->set_stream(stream); }

void OperatorContext::check_indices() { reject_fault(state_->kernels->take_fault()); }

}  // namespace lockstep
