#include <cstring>
#include <optional>

#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/experts/operations.h"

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
             .quantization = source.quantization};

    // Each expert's first projection, and then each one's down projection.
    std::vector<ExpertMatrix> matrices;
    std::vector<size_t> starts = {0};
    const auto plan = [&](int outputs, int inputs, int unit) {
      const MatrixSource shape{outputs, inputs, {}, {source.quantization}, unit};
      // Only a quantised matrix's groups start afresh in each unit.
      const bool plain = source.quantization == Quantization::none;
      matrices.push_back({quantized::Layout(plain ? MatrixSource{outputs, inputs} : shape)});
      starts.push_back(starts.back() + round_up(loader_->bytes_of(shape), kAlignment));
      table.wide &= inputs % 8 == 0 && unit % 8 == 0;
    };
    for (const int width : source.widths) plan((source.gated ? 2 : 1) * width, source.size, 0);
    for (const int width : source.widths) plan(source.size, width, source.unit);
    packed->weights = backend_.allocate(starts.back(), Memory::device);

    std::vector<float> biases;
    std::vector<std::pair<int, size_t>> bias_starts;
    const auto load = [&](int index, const MatrixSource& matrix, const std::vector<float>& bias) {
      matrices[index].weights = &packed->weights[starts[index]];
      loader_->load_into(matrix, &packed->weights[starts[index]]);
      if (!bias.empty()) bias_starts.emplace_back(index, biases.size());
      biases.insert(biases.end(), bias.begin(), bias.end());
    };
    for (int expert = 0; expert < table.count; ++expert) {
      if (source.widths[expert] == 0) continue;
      const ExpertSource stored = source.open(expert);
      load(expert, stored.in, stored.in_bias);
      load(table.count + expert, stored.down, stored.down_bias);
    }
    const float* device_biases = send(biases, packed->biases);
    for (const auto& [index, start] : bias_starts) matrices[index].bias = device_biases + start;
    table.in = send(matrices, packed->matrices);
    table.down = table.in + table.count;
    table.widths = send(source.widths, packed->widths);
    return packed;
  }

  void route(const RouteArgs& args) override { cuda::route(args, backend_.queue()); }

  void run(const ExpertArgs& args) override {
    run_experts(args, static_cast<const DeviceExperts&>(*args.weights).table, backend_.queue());
  }

 private:
  /// By way of the loader's pinned memory, as one row of 16-bit weights.
  template <typename T>
  const T* send(const std::vector<T>& items, Buffer& memory) {
    const size_t bytes = items.size() * sizeof(T);
    const auto read = [&](int, int, void* to) { std::memcpy(to, items.data(), bytes); };
    memory = backend_.allocate(bytes, Memory::device);
    loader_->load_into({1, static_cast<int>(bytes / 2), read}, memory.get());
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
