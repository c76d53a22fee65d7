#pragma once

#include "kernels/cuda/attention/implementations.h"
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/matrix.h"
#include "kernels/cuda/module.h"
#include "kernels/cuda/quantized/quantized_matmul.h"
#include "kernels/decode_kernels.h"

namespace lockstep::cuda {

BackendTraits choose_traits(const GpuOptions& options);

/// One GPU and one stream. Each call leaves that GPU as the calling thread's current device.
class CudaBackend final : public GpuBackend, public DecodeKernels {
 public:
  explicit CudaBackend(const GpuOptions& options);
  ~CudaBackend() override;

  const BackendTraits& traits() const override { return traits_; }

  Buffer allocate(size_t bytes, Memory kind) override;
  void upload(const void* host, void* device, size_t bytes) override;
  void download(const void* device, void* host, size_t bytes) override;
  std::unique_ptr<Event> make_event() override;
  size_t spare_bytes(double utilization) override;

  std::unique_ptr<Matrix> pack(const MatrixSource& source) override;

  void embed(const EmbedArgs& args) override;
  void add_norm(const AddNormArgs& args) override;
  void matmul(const MatmulArgs& args) override;
  void activate(const ActivateArgs& args) override;
  void rotary_angles(const RotaryAnglesArgs& args) override;
  void mean_squares(const MeanSquaresArgs& args) override;
  void rotate_and_cache(const RotateAndCacheArgs& args) override;
  void attend(const AttendArgs& args) override;
  void copy_rows(const CopyRowsArgs& args) override;
  void copy_blocks(const CopyBlocksArgs& args) override;
  void sample(const SampleArgs& args) override;
  void rotate_and_attend(const RotateAndCacheArgs& rotation, const AttendArgs& args) override;
  void sample_with(const SampleArgs& args, const SampleTables* tables) override;

  ExpertKernels& experts() override { return *experts_; }
  StateKernels& states() override { return *states_; }
  LatentKernels& latents() override { return *latents_; }
  LoraKernels* loras() override { return loras_.get(); }

  int replay_size(int sequences, int limit) const override;
  void replay(int size, const std::function<void()>& work) override;
  void record(int size, const std::function<void()>& work) override;
  void stop_replaying() override;
  void trim() override;
  Choices& choices() override { return choices_; }
  DeviceLimits measure_limits(const std::function<void()>& together) override;
  void* stream() override { return queue_.stream(); }

  /// Selects the device, too.
  const Queue& queue() const;

 private:
  bool deterministic() const { return traits_.partial_type == DType::float64; }
  void copy(const void* from, void* to, size_t bytes, cudaMemcpyKind kind) const;

  BackendTraits traits_;
  bool use_graphs_;
  Choices choices_;
  Queue queue_;
  MatrixLoader loader_;
  Matmul matmul_;
  QuantizedMatmul quantized_{queue_, matmul_};
  Graphs graphs_;
  std::unique_ptr<CudnnAttention> cudnn_;
  std::unique_ptr<ExpertKernels> experts_;
  std::unique_ptr<StateKernels> states_;
  std::unique_ptr<LatentKernels> latents_;
  std::unique_ptr<LoraKernels> loras_;
};

std::unique_ptr<ExpertKernels> make_expert_kernels(CudaBackend& backend);
std::unique_ptr<StateKernels> make_state_kernels(CudaBackend& backend);
std::unique_ptr<LatentKernels> make_latent_kernels(CudaBackend& backend);

}  // namespace lockstep::cuda
