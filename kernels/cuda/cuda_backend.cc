#include "kernels/cuda/cuda_backend.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/cuda/attention/operations.h"
#include "kernels/cuda/check.h"
#include "kernels/cuda/device_limits.h"
#include "kernels/cuda/devices.h"
#include "kernels/cuda/exact_sums.h"
#include "kernels/cuda/lora.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/quantized/operations.h"
#include "kernels/cuda/sampling/operations.h"
#include "kernels/cuda/support.h"
#include "kernels/expert_kernels.h"
#include "kernels/latent_kernels.h"
#include "kernels/state_kernels.h"

namespace lockstep::cuda {

BackendTraits choose_traits(const GpuOptions& options) {
  const DType type = options.weight_type;
  require_half_type(type);
  const GpuInfo gpu = require_device(options.device);
  constexpr size_t kLargeGpuBytes = size_t{64} << 30;
  return {.description =
              fmt::format("cuda:{} ({}, sm_{}{})", options.device, gpu.name, gpu.compute_capability,
                          options.deterministic ? ", deterministic" : ""),
          .weight_type = type,
          .activation_type = type,
          .partial_type = options.deterministic ? DType::float64 : type,
          .cache_type = type,
          .steps_in_flight = 2,
          .max_logit_rows = 256,
          .default_batched_tokens = gpu.memory_bytes >= kLargeGpuBytes ? 8192 : 2048,
          .needs_warm_up = true};
}

CudaBackend::CudaBackend(const GpuOptions& options)
    : traits_(choose_traits(options)),
      use_graphs_(options.graphs),
      choices_(options.choices),
      queue_(options.device),
      loader_(queue_, options.weight_type),
      matmul_(queue_, options.log),
      graphs_(queue_),
      cudnn_(make_cudnn_attention(queue_, require_device(options.device).compute_capability,
                                  options.log)),
      experts_(make_expert_kernels(*this)),
      states_(make_state_kernels(*this)),
      latents_(make_latent_kernels(*this)),
      loras_(make_lora_kernels(queue_)) {}

CudaBackend::~CudaBackend() {
  cudaSetDevice(queue_.device());
  cudaStreamSynchronize(queue_.stream());
}

const Queue& CudaBackend::queue() const {
  select_device(queue_.device());
  return queue_;
}

Buffer CudaBackend::allocate(size_t bytes, Memory kind) {
  return (kind == Memory::staging ? allocate_pinned : allocate_device)(queue_.device(), bytes);
}

void CudaBackend::copy(const void* from, void* to, size_t bytes, cudaMemcpyKind kind) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, queue().stream()), "cudaMemcpyAsync");
}

void CudaBackend::upload(const void* host, void* device, size_t bytes) {
  copy(host, device, bytes, cudaMemcpyHostToDevice);
}

void CudaBackend::download(const void* device, void* host, size_t bytes) {
  copy(device, host, bytes, cudaMemcpyDeviceToHost);
}

std::unique_ptr<Event> CudaBackend::make_event() { return std::make_unique<CudaEvent>(queue_); }

size_t CudaBackend::spare_bytes(double utilization) {
  select_device(queue_.device());
  const MemoryInfo memory = memory_info();
  const size_t for_graphs = use_graphs_ ? std::min(Graphs::kReserveBytes, memory.total / 32) : 0;
  const size_t taken = memory.total - memory.free + for_graphs;
  const auto allowed = static_cast<size_t>(std::clamp(utilization, 0.0, 1.0) * memory.total);
  return allowed - std::min(taken, allowed);
}

std::unique_ptr<Matrix> CudaBackend::pack(const MatrixSource& source) {
  // The exact products need neither cuBLASLt's layout nor its scratch memory.
  if (source.form.codes == Quantization::none || deterministic()) return loader_.load(source);
  return quantized_.pack(source, loader_);
}

void CudaBackend::embed(const EmbedArgs& args) {
  const LookUp look_up = quantized::weights_of(args.table) ? embed_quantized : cuda::embed;
  if (deterministic()) return embed_exactly(look_up, args, traits_.weight_type, queue());
  look_up(args, queue());
}

void CudaBackend::add_norm(const AddNormArgs& args) { cuda::add_norm(args, queue()); }
void CudaBackend::activate(const ActivateArgs& args) { cuda::activate(args, queue()); }
void CudaBackend::copy_rows(const CopyRowsArgs& args) { cuda::copy_rows(args, queue()); }
void CudaBackend::copy_blocks(const CopyBlocksArgs& args) { cuda::copy_blocks(args, queue()); }
void CudaBackend::sample(const SampleArgs& args) { cuda::sample(args, queue()); }

void CudaBackend::attend(const AttendArgs& args) {
  if (deterministic()) return attend_in_spans(args, queue());
  attend_as_chosen(args, queue(), choices_, cudnn_.get());
}

void CudaBackend::rotary_angles(const RotaryAnglesArgs& args) {
  cuda::rotary_angles(args, queue());
}

void CudaBackend::mean_squares(const MeanSquaresArgs& args) {
  cuda::mean_squares(args, mean_square_type(traits_.partial_type), queue());
}

void CudaBackend::rotate_and_cache(const RotateAndCacheArgs& args) {
  cuda::rotate_and_cache(args, mean_square_type(traits_.partial_type), queue());
}

void CudaBackend::rotate_and_attend(const RotateAndCacheArgs& rotation, const AttendArgs& args) {
  const Ranking& ranking = choices_.ranking(Operation::decode_attention, 0);
  const bool own = deterministic() || ranking[0] == Implementation::own;
  if (own && attend_rotating(rotation, args, deterministic(), queue())) return;
  rotate_and_cache(rotation);
  attend(args);
}

void CudaBackend::sample_with(const SampleArgs& args, const SampleTables* tables) {
  cuda::sample_with(args, tables, queue());
}

void CudaBackend::matmul(const MatmulArgs& args) {
  if (deterministic()) return matmul_exactly(args, queue());
  select_device(queue_.device());
  if (quantized::weights_of(args.weight)) return quantized_.run(args, choices_);
  matmul_.run(args, choices_);
}

int CudaBackend::replay_size(int sequences, int limit) const {
  return use_graphs_ ? Graphs::padded_size(sequences, limit) : 0;
}

void CudaBackend::replay(int size, const std::function<void()>& work) {
  if (!use_graphs_) return work();
  select_device(queue_.device());
  graphs_.replay(size, work);
}

void CudaBackend::record(int size, const std::function<void()>& work) {
  select_device(queue_.device());
  graphs_.record(size, work);
}

void CudaBackend::trim() {
  select_device(queue_.device());
  graphs_.clear();
}

void CudaBackend::stop_replaying() {
  use_graphs_ = false;
  cudaSetDevice(queue_.device());
  graphs_.clear();
}

DeviceLimits CudaBackend::measure_limits(const std::function<void()>& together) {
  return cuda::measure_limits(queue(), matmul_, traits_.weight_type, together);
}

}  // namespace lockstep::cuda
