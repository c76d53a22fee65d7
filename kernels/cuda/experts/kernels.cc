#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/check.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/experts/operations.h"
#include "kernels/cuda/experts/plain.h"
#include "kernels/cuda/quantized/operations.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kAlignment = 256;

/// The weights are one allocation, since the driver rounds each large one up to 2 MiB.
struct DeviceExperts final : ExpertWeights {
  Buffer weights;
  Buffer biases;
  Buffer matrices;
  Buffer widths;
  ExpertTable table;
};

/// Device memory whose size is known only once it is full, like a vector's.
struct GrowingBuffer {
  /// Keeps what is used.
  void resize(CudaBackend& backend, size_t bytes) {
    if (bytes == capacity) return;
    Buffer fresh = backend.allocate(bytes, Memory::device);
    if (used > 0) {
      check(cudaMemcpyAsync(fresh.get(), memory.get(), used, cudaMemcpyDeviceToDevice,
                            backend.queue().stream()),
            "cudaMemcpyAsync");
      check(cudaStreamSynchronize(backend.queue().stream()), "cudaStreamSynchronize");
    }
    memory = std::move(fresh);
    capacity = bytes;
  }

  Buffer memory;
  size_t used = 0;
  size_t capacity = 0;
};

class CudaExperts final : public ExpertKernels {
 public:
  explicit CudaExperts(CudaBackend& backend) : backend_(backend) {}

  std::unique_ptr<ExpertWeights> pack(const ExpertsSource& source) override {
    if (!loader_) loader_.emplace(backend_.queue(), source.type);
    auto packed = std::make_unique<DeviceExperts>();
    ExpertTable& table = packed->table;
    table = {.count = static_cast<int>(source.widths.size()),
             .widest = std::ranges::max(source.widths),
             .gated = source.gated,
             .unit = source.unit};

    // Each expert's first projection, and then each one's down projection.
    std::vector<ExpertMatrix> matrices(2 * source.widths.size(), {quantized::Layout({})});
    std::vector<size_t> starts(matrices.size());
    GrowingBuffer weights;
    std::vector<float> biases;
    std::vector<std::pair<int, size_t>> bias_starts;
    const auto load = [&](int index, const MatrixSource& matrix, const std::vector<float>& bias) {
      // Only a quantised matrix's spans start afresh in each unit.
      const bool plain = matrix.form.codes == Quantization::none;
      const quantized::Layout layout(plain ? MatrixSource{matrix.outputs, matrix.inputs} : matrix);
      matrices[index].layout = layout;
      table.wide &= has_wide_spans(layout);
      table.most_bits = std::max(table.most_bits, bits_of(layout));
      starts[index] = weights.used;
      loader_->load_into(matrix, weights.memory.get() + weights.used);
      weights.used += room_for(matrix);
      if (!bias.empty()) bias_starts.emplace_back(index, biases.size());
      biases.insert(biases.end(), bias.begin(), bias.end());
    };
    for (int expert = 0; expert < table.count; ++expert) {
      if (source.widths[expert] == 0) continue;
      const ExpertSource stored = source.open(expert);
      if (weights.used + room_for(stored.in) + room_for(stored.down) > weights.capacity)
        weights.resize(backend_, weights.used + room_from(source, expert, stored));
      load(expert, stored.in, stored.in_bias);
      load(table.count + expert, stored.down, stored.down_bias);
    }
    weights.resize(backend_, weights.used);
    packed->weights = std::move(weights.memory);
    for (size_t i = 0; i < starts.size(); ++i)
      matrices[i].weights = packed->weights.get() + starts[i];
    const float* device_biases = send(biases, packed->biases);
    for (const auto& [index, start] : bias_starts) matrices[index].bias = device_biases + start;
    table.in = send(matrices, packed->matrices);
    table.down = table.in + table.count;
    table.widths = send(source.widths, packed->widths);
    return packed;
  }

  void route(const RouteArgs& args) override { cuda::route(args, backend_.queue()); }

  void run(const ExpertArgs& args) override {
    const ExpertTable& table = static_cast<const DeviceExperts&>(*args.weights).table;
    backend_.choices().run(Operation::experts, args.in.count, [&](Implementation which) {
      (which == Implementation::plain ? run_experts_plainly : run_experts)(args, table,
                                                                           backend_.queue());
      return true;
    });
  }

 private:
  size_t room_for(const MatrixSource& matrix) const {
    return round_up(loader_->bytes_of(matrix), kAlignment);
  }

  /// For an expert and those after it, if they have its forms. Each shows its own as it is opened.
  size_t room_from(const ExpertsSource& source, int first, const ExpertSource& stored) const {
    MatrixSource in = stored.in;
    MatrixSource down = stored.down;
    size_t bytes = 0;
    for (size_t expert = first; expert < source.widths.size(); ++expert) {
      in.outputs = (source.gated ? 2 : 1) * source.widths[expert];
      down.inputs = source.widths[expert];
      bytes += room_for(in) + room_for(down);
    }
    return bytes;
  }

  template <typename T>
  const T* send(const std::vector<T>& items, Buffer& memory) {
    memory = backend_.allocate(items.size() * sizeof(T), Memory::device);
    loader_->send(std::as_bytes(std::span(items)), memory.get());
    return reinterpret_cast<const T*>(memory.get());
  }

  CudaBackend& backend_;
  std::optional<MatrixLoader> loader_;
};

}  // namespace

std::unique_ptr<ExpertKernels> make_expert_kernels(CudaBackend& backend) {
  return std::make_unique<CudaExperts>(backend);
}

}  // namespace lockstep::cuda
