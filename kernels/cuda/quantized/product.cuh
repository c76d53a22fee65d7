#pragma once

// One thread block's part of a quantised matmul. Each warp multiplies a panel of weights by the
// block's rows of activations. The weights are the tensor cores' 16-row operand, so that a batch of
// few rows wastes little.
//
// Those cores do not mind in what order the inputs come, if both operands agree. So lane 4 g + t
// takes inputs 8 t to 8 t + 7 of a group, of the panel's rows 4 g to 4 g + 3 and of activation row
// g. Each of those is 16 bytes in a run, and needs no shuffling.

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/quantized/unpack.cuh"
#include "kernels/cuda/rows.cuh"

namespace lockstep::cuda {

inline constexpr int kProductWarps = 4;
inline constexpr int kProductThreads = kProductWarps * kWarpSize;
inline constexpr int kProductOutputs = kProductWarps * quantized::kPanel;
/// The groups that are copied to shared memory together.
inline constexpr int kStageGroups = 2;

struct ProductParams {
  MatmulArgs args;
  quantized::Layout layout;
  const std::byte* weights = nullptr;
  bool wide = false;  ///< Whether activations can be copied 16 bytes at a time.
  /// Where there are too few outputs to fill the device, the grid's z splits the stages, and the
  /// sums go to `parts`, [splits, rows, outputs].
  int split_stages = 0;
  float* parts = nullptr;
  /// With them, the last block of each tile adds the parts up. Without, another kernel does.
  unsigned* arrivals = nullptr;
};

template <typename T, typename Format, int kRows>
class BlockProduct {
  static constexpr int kStages = 4;
  static constexpr int kRowBytes = quantized::kGroup * sizeof(T);
  /// The spare row puts the two groups' copies of a row in different banks.
  static constexpr int kInputBytes = (kRows + 1) * kRowBytes;
  static constexpr int kGroupBytes = kInputBytes + kProductWarps * Format::kBlockBytes;
  static constexpr int kLaneWords = Format::kWords / 4;
  static constexpr int kSumPitch = kProductOutputs + 4;

 public:
  static constexpr int kSharedBytes = kStages * kStageGroups * kGroupBytes;
  static_assert(kRows * kSumPitch * sizeof(float) <= kSharedBytes);

  __device__ explicit BlockProduct(const ProductParams& params) : params_(params) {}

  __device__ __forceinline__ void add_stages(int first, int end) {
#pragma unroll 1
    for (int stage = first - (kStages - 1); stage < end; ++stage) {
      ptx::wait_copies<kStages - 2>();
      __syncthreads();
      if (const int ahead = stage + kStages - 1; ahead < end) {
        fetch_weights(ahead);
        fetch_inputs(ahead);
      }
      ptx::commit_copies();
      if (stage < first) continue;
#pragma unroll
      for (int i = 0; i < kStageGroups; ++i) add_group(place_of(stage, i));
    }
  }

  /// Calls `visit(row, output, sum)`, with a warp's lanes on neighbouring outputs.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_sum(Visitor visit) const {
    auto* table = reinterpret_cast<float*>(shared_memory());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const auto& sums = sums_[i / 2];
      const int odd = i % 2;
      const int row = i / 2 * 8 + lane_index() % 4 * 2 + odd;
      *reinterpret_cast<float4*>(table + row * kSumPitch + thread_index() / 4 * 4) = {
          sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]};
    }
    __syncthreads();
    const int output = static_cast<int>(blockIdx.y) * kProductOutputs + thread_index();
    const int rows = min(int{kRows}, params_.args.in.count - first_row());
    if (output >= params_.layout.outputs) return;
    for (int row = 0; row < rows; ++row) {
      visit(first_row() + row, output, table[row * kSumPitch + thread_index()]);
    }
  }

 private:
  __device__ static int first_row() { return static_cast<int>(blockIdx.x) * kRows; }

  __device__ static std::byte* place_of(int stage, int group) {
    return shared_memory() + (stage % kStages * kStageGroups + group) * kGroupBytes;
  }

  __device__ static int block_offset() { return kInputBytes + warp_index() * Format::kBlockBytes; }

  /// In shared memory, a block's words are in the order in which lanes read them.
  __device__ static int word_offset(int word) {
    return quantized::kHeaderBytes + (word * kWarpSize + lane_index()) * 16;
  }

  /// Blocks past the matrix's edge become zeros.
  __device__ __forceinline__ void fetch_weights(int stage) const {
    const quantized::Layout& layout = params_.layout;
    const int panel = static_cast<int>(blockIdx.y) * kProductWarps + warp_index();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kStageGroups; ++i) {
      const int group = stage * kStageGroups + i;
      const bool exists = panel < layout.panels && group < layout.groups;
      const int64_t index = exists ? int64_t{panel} * layout.groups + group : 0;
      const std::byte* from = params_.weights + index * Format::kBlockBytes;
      std::byte* to = place_of(stage, i) + block_offset();
      if (lane * 16 < quantized::kHeaderBytes) {
        ptx::copy_async(to + lane * 16, from + lane * 16, exists);
      }
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word) {
        const int at = (lane % 4 * kLaneWords + word) * quantized::kPanel + lane / 4 * 4;
        ptx::copy_async(to + word_offset(word), from + quantized::kHeaderBytes + at * 4, exists);
      }
    }
  }

  /// Short groups, and rows past the last, are filled with zeros.
  __device__ __forceinline__ void fetch_inputs(int stage) const {
    constexpr int kRowsAtOnce = kProductThreads / (4 * kStageGroups);
    const Rows& in = params_.args.in;
    const int own_group = thread_index() / 4 % kStageGroups;
    const int within = thread_index() % 4 * kWide;
    const Range span = params_.layout.span_of(stage * kStageGroups + own_group);
#pragma unroll
    for (int i = 0; i < kRows; i += kRowsAtOnce) {
      const int row = i + thread_index() / (4 * kStageGroups);
      const int count = first_row() + row < in.count ? span.count - within : 0;
      const uint16_t* from = count > 0
                                 ? row_start<uint16_t>(in, first_row() + row) + span.first + within
                                 : row_start<uint16_t>(in, 0);
      auto* to = reinterpret_cast<uint16_t*>(place_of(stage, own_group) + row * kRowBytes) + within;
      if (params_.wide) {
        ptx::copy_async(to, from, count > 0);
        continue;
      }
#pragma unroll 1
      for (int k = 0; k < kWide; ++k) to[k] = k < count ? from[k] : 0;
    }
  }

  __device__ __forceinline__ void unpack_block(const std::byte* block,
                                               uint32_t (&pairs)[4][4]) const {
    const auto headers = reinterpret_cast<const Vector<uint16_t, 4>*>(block)[lane_index() / 4];
    uint32_t words[4][kLaneWords];
#pragma unroll
    for (int word = 0; word < kLaneWords; ++word) {
      const auto of_rows = *reinterpret_cast<const Vector<uint32_t, 4>*>(block + word_offset(word));
#pragma unroll
      for (int row = 0; row < 4; ++row) words[row][word] = of_rows.at[row];
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) unpack<T>(Format{}, headers.at[row], words[row], pairs[row]);
  }

  __device__ __forceinline__ void add_group(const std::byte* group) {
    uint32_t pairs[4][4];
    unpack_block(group + block_offset(), pairs);
    const auto* inputs = reinterpret_cast<const Vector<uint32_t, 4>*>(group) + lane_index();
#pragma unroll
    for (int tile = 0; tile < kRows / 8; ++tile) {
      const Vector<uint32_t, 4> in = inputs[tile * kWarpSize];
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
#pragma unroll
        for (int row = 0; row < 4; row += 2) {
          const uint32_t weights[4] = {pairs[row][k], pairs[row + 1][k], pairs[row][k + 1],
                                       pairs[row + 1][k + 1]};
          ptx::mma<T>(sums_[tile][row / 2], weights, in.at[k], in.at[k + 1]);
        }
      }
    }
  }

  const ProductParams& params_;
  float sums_[kRows / 8][2][4] = {};
};

}  // namespace lockstep::cuda
