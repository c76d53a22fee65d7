// An adapter has a hundredth or so of its layer's arithmetic, so these use no tensor cores. A block
// reads its adapter's weights once for a tile of rows.

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/lora.h"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileSums = kLoraTileRows * kLoraRankStep;
constexpr int kOwnOutputs = kLoraPanel / kWarpSize;

struct ShrinkParams {
  LoraArgs args;
  bool wide = false;  ///< Every piece is whole and aligned.
};

/// A block's tile, and what the tile's adapter has for the block's part.
struct Job {
  __device__ __forceinline__ explicit Job(const LoraArgs& args)
      : rows(args.tiles[blockIdx.x].rows),
        count(args.tiles[blockIdx.x].count),
        first_low(static_cast<int>(blockIdx.z) * args.max_rank) {
    const int index = args.tiles[blockIdx.x].slot;
    if (index < 0) return;
    slot = args.slots + index * args.slot_bytes;
    part = reinterpret_cast<const LoraPart*>(slot)[args.parts.first + blockIdx.z];
  }

  const int32_t* rows;
  int count;
  int first_low;
  const std::byte* slot = nullptr;
  LoraPart part;
};

template <typename T>
__device__ __forceinline__ Vector<float, kWide> load_piece(const T* from, int count, bool wide) {
  if (wide) return load_floats<kWide>(from);
  Vector<float, kWide> values;
#pragma unroll
  for (int i = 0; i < kWide; ++i) values.at[i] = i < count ? static_cast<float>(from[i]) : 0.0F;
  return values;
}

/// Each unit is cut into pieces of `kWide` inputs. In float64, each piece's sum is on the grid.
template <typename T, typename Total>
__device__ __forceinline__ void add_own_pieces(const ShrinkParams& params, const Job& job,
                                               int first_rank, Total (&totals)[kTileSums]) {
  const Rows& in = params.args.in;
  const int64_t stride = (in.width + kLoraInputStep - 1) / kLoraInputStep * kLoraInputStep;
  const T* a = reinterpret_cast<const T*>(job.slot + job.part.a) + first_rank * stride;
  const int unit = params.args.unit > 0 ? params.args.unit : in.width;
  const int unit_pieces = (unit + kWide - 1) / kWide;
#pragma unroll 1
  for (int piece = thread_index();; piece += kThreads) {
    const int within = piece % unit_pieces * kWide;
    const int first = piece / unit_pieces * unit + within;
    if (first >= in.width) return;
    const int count = min(unit - within, in.width - first);
    Vector<float, kWide> weights[kLoraRankStep];
#pragma unroll
    for (int rank = 0; rank < kLoraRankStep; ++rank)
      weights[rank] = load_piece(a + rank * stride + first, count, params.wide);
#pragma unroll
    for (int row = 0; row < kLoraTileRows; ++row) {
      if (row >= job.count) continue;
      const auto inputs = load_piece(row_start<T>(in, job.rows[row]) + first, count, params.wide);
#pragma unroll
      for (int rank = 0; rank < kLoraRankStep; ++rank) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kWide; ++i) sum = fmaf(inputs.at[i], weights[rank].at[i], sum);
        if constexpr (std::is_same_v<Total, double>) {
          totals[row * kLoraRankStep + rank] += on_grid(sum);
        } else {
          totals[row * kLoraRankStep + rank] += sum;
        }
      }
    }
  }
}

/// A block has a tile, `kLoraRankStep` ranks and a part.
template <typename T, typename Total>
__global__ void __launch_bounds__(kThreads)
    lora_shrink_kernel(const __grid_constant__ ShrinkParams params) {
  const Job job(params.args);
  const int first_rank = static_cast<int>(blockIdx.y) * kLoraRankStep;
  auto* by_warp = reinterpret_cast<Total*>(shared_memory());
  const bool adds = first_rank < job.part.rank;
  if (adds) {
    Total totals[kTileSums] = {};
    add_own_pieces<T>(params, job, first_rank, totals);
#pragma unroll
    for (int i = 0; i < kTileSums; ++i) {
      if (i / kLoraRankStep >= job.count) continue;
      const Total total = warp_reduce(totals[i], Sum{});
      if (lane_index() == 0) by_warp[warp_index() * kTileSums + i] = total;
    }
    __syncthreads();
  }
  const int row = thread_index() / kLoraRankStep;
  if (row >= job.count) return;
  Total total = 0;
  for (int warp = 0; adds && warp < kWarps; ++warp)
    total += by_warp[warp * kTileSums + thread_index()];
  const int column = job.first_low + first_rank + thread_index() % kLoraRankStep;
  row_start<Total>(params.args.low, job.rows[row])[column] = total;
}

template <typename T>
__device__ __forceinline__ void add_to_output(const Rows& out, int row, int column, float sum) {
  if (out.dtype == DType::float64) {
    row_start<double>(out, row)[column] += on_grid(sum);
  } else if (out.dtype == DType::float32) {
    row_start<float>(out, row)[column] += sum;
  } else {
    T& value = row_start<T>(out, row)[column];
    value = static_cast<T>(static_cast<float>(value) + sum);
  }
}

/// A block has a tile, a panel for each warp, and a part.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    lora_expand_kernel(const __grid_constant__ LoraArgs args) {
  const Job job(args);
  const int ranks = job.part.rank;
  if (ranks == 0) return;
  auto* low = reinterpret_cast<float*>(shared_memory());
  for (int i = thread_index(); i < ranks * kLoraTileRows; i += kThreads) {
    const int row = i % kLoraTileRows;
    const int column = job.first_low + i / kLoraTileRows;
    float value = 0;
    if (row < job.count) {
      value = args.unit > 0 ? static_cast<float>(row_start<double>(args.low, job.rows[row])[column])
                            : row_start<float>(args.low, job.rows[row])[column];
    }
    low[i] = job.part.scale * value;
  }
  __syncthreads();

  const int panel = static_cast<int>(blockIdx.y) * kWarps + warp_index();
  const int first = panel * kLoraPanel + lane_index() * kOwnOutputs;
  if (first >= job.part.outputs.count) return;
  const T* b = reinterpret_cast<const T*>(job.slot + job.part.b) +
               int64_t{panel} * ranks * kLoraPanel + lane_index() * kOwnOutputs;
  float sums[kLoraTileRows][kOwnOutputs] = {};
#pragma unroll 4
  for (int rank = 0; rank < ranks; ++rank) {
    const auto weights = load_floats<kOwnOutputs>(b + rank * kLoraPanel);
    const auto factors = load_floats<kLoraTileRows>(low + rank * kLoraTileRows);
#pragma unroll
    for (int row = 0; row < kLoraTileRows; ++row) {
#pragma unroll
      for (int i = 0; i < kOwnOutputs; ++i)
        sums[row][i] = fmaf(factors.at[row], weights.at[i], sums[row][i]);
    }
  }
#pragma unroll
  for (int row = 0; row < kLoraTileRows; ++row) {
#pragma unroll
    for (int i = 0; i < kOwnOutputs; ++i) {
      if (row >= job.count || first + i >= job.part.outputs.count) continue;
      add_to_output<T>(args.out, job.rows[row], job.part.outputs.first + first + i, sums[row][i]);
    }
  }
}

class CudaLoraKernels final : public LoraKernels {
 public:
  explicit CudaLoraKernels(const Queue& queue) : queue_(queue) {}

  void shrink(const LoraArgs& args) override {
    const ShrinkParams params{args, args.unit % kWide == 0 && are_wide({args.in})};
    with_half_type(args.weight_type, [&]<typename T>(T) {
      run(args.unit > 0 ? lora_shrink_kernel<T, double> : lora_shrink_kernel<T, float>, args,
          args.max_rank / kLoraRankStep, sizeof(double) * kWarps * kTileSums, params);
    });
  }

  void expand(const LoraArgs& args) override {
    with_half_type(args.weight_type, [&]<typename T>(T) {
      run(lora_expand_kernel<T>, args, ceil_div(args.widest, kWarps * kLoraPanel),
          sizeof(float) * kLoraTileRows * args.max_rank, args);
    });
  }

 private:
  template <typename Params>
  void run(void (*kernel)(Params), const LoraArgs& args, int blocks, size_t shared_bytes,
           const Params& params) const {
    if (args.tile_count == 0 || args.parts.count == 0 || blocks == 0) return;
    select_device(queue_.device());
    const dim3 grid(args.tile_count, blocks, args.parts.count);
    launch(kernel, LaunchShape{grid, kThreads, shared_bytes}, queue_.stream(), params);
  }

  const Queue& queue_;
};

}  // namespace

std::unique_ptr<LoraKernels> make_lora_kernels(const Queue& queue) {
  return std::make_unique<CudaLoraKernels>(queue);
}

}  // namespace lockstep::cuda
