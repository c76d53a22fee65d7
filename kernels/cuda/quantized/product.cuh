#pragma once

// One thread block's part of a quantised matmul, or of an expert's. Each warp multiplies a panel of
// weights by the block's rows of activations. The weights are the tensor cores' 16-row operand, so
// that a batch of few rows wastes little.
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

/// In place of a quantised format: dense rows of 16-bit weights.
struct PlainWeights {
  static constexpr int kWords = quantized::kGroup / 2;
  static constexpr int kBlockBytes = kWords * quantized::kPanel * sizeof(uint32_t);
};

/// Which of a product's rows and outputs a block has.
struct GridTile {
  __device__ static int first_row(int rows) { return static_cast<int>(blockIdx.x) * rows; }
  __device__ static int output_block() { return static_cast<int>(blockIdx.y); }
  /// The row of the inputs that holds one of the product's.
  __device__ static int source_of(int row) { return row; }
};

template <typename T, typename Format, int kRows, typename Tile = GridTile>
class BlockProduct {
  static constexpr bool kPlain = std::is_same_v<Format, PlainWeights>;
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

  __device__ explicit BlockProduct(const ProductParams& params, Tile tile = {})
      : params_(params), tile_(tile) {}

  __device__ __forceinline__ void add_stages(int first, int end) {
#pragma unroll 1
    for (int stage = first - (kStages - 1); stage < end; ++stage) {
      ptx::wait_copies<kStages - 2>();
      __syncthreads();
      if (const int ahead = stage + kStages - 1; ahead < end) {
        if constexpr (kPlain) {
          fetch_plain_weights(ahead);
        } else {
          fetch_weights(ahead);
        }
        fetch_inputs(ahead);
      }
      ptx::commit_copies();
      if (stage < first) continue;
#pragma unroll
      for (int i = 0; i < kStageGroups; ++i) add_group(place_of(stage, i));
    }
  }

  /// Lets any thread read any of the block's sums with `sum_at`.
  __device__ __forceinline__ void share_sums() const {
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
  }

  __device__ static float sum_at(int row, int output) {
    return reinterpret_cast<const float*>(shared_memory())[row * kSumPitch + output];
  }

  /// Calls `visit(row, output, sum)`, with a warp's lanes on neighbouring outputs.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_sum(Visitor visit) const {
    share_sums();
    const int output = tile_.output_block() * kProductOutputs + thread_index();
    const int rows = min(int{kRows}, params_.args.in.count - first_row());
    if (output >= params_.layout.outputs) return;
    for (int row = 0; row < rows; ++row) {
      visit(first_row() + row, output, sum_at(row, thread_index()));
    }
  }

 private:
  __device__ int first_row() const { return tile_.first_row(kRows); }

  __device__ static std::byte* place_of(int stage, int group) {
    return shared_memory() + (stage % kStages * kStageGroups + group) * kGroupBytes;
  }

  __device__ static int block_offset() { return kInputBytes + warp_index() * Format::kBlockBytes; }

  /// In shared memory, a block's words are in the order in which lanes read them.
  __device__ static int word_offset(int word) {
    return (kPlain ? 0 : quantized::kHeaderBytes) + (word * kWarpSize + lane_index()) * 16;
  }

  /// Blocks past the matrix's edge become zeros.
  __device__ __forceinline__ void fetch_weights(int stage) const {
    const quantized::Layout& layout = params_.layout;
    const int panel = tile_.output_block() * kProductWarps + warp_index();
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kStageGroups; ++i) {
      const int group = stage * kStageGroups + i;
      const bool exists = panel < layout.panels && group < layout.blocks;
      const int64_t index = exists ? int64_t{panel} * layout.blocks + group : 0;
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

  /// The first `count` of `kWide` elements, and zeros after them.
  __device__ __forceinline__ void fetch(uint16_t* to, const uint16_t* from, int count) const {
    if (params_.wide) return ptx::copy_async(to, from, count > 0);
#pragma unroll 1
    for (int k = 0; k < kWide; ++k) to[k] = k < count ? from[k] : 0;
  }

  __device__ __forceinline__ void fetch_plain_weights(int stage) const {
    const quantized::Layout& layout = params_.layout;
    const auto* weights = reinterpret_cast<const uint16_t*>(params_.weights);
    const int first = tile_.output_block() * kProductOutputs + thread_index() / 4 * 4;
#pragma unroll
    for (int i = 0; i < kStageGroups; ++i) {
      const int input = (stage * kStageGroups + i) * quantized::kGroup + lane_index() % 4 * kWide;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int count = first + row < layout.outputs ? layout.inputs - input : 0;
        const int64_t at = count > 0 ? int64_t{first + row} * layout.inputs + input : 0;
        std::byte* to = place_of(stage, i) + block_offset() + word_offset(row);
        fetch(reinterpret_cast<uint16_t*>(to), weights + at, count);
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
      const uint16_t* from =
          count > 0
              ? row_start<uint16_t>(in, tile_.source_of(first_row() + row)) + span.first + within
              : row_start<uint16_t>(in, 0);
      auto* to = reinterpret_cast<uint16_t*>(place_of(stage, own_group) + row * kRowBytes) + within;
      fetch(to, from, count);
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

  __device__ __forceinline__ static void read_block(const std::byte* block,
                                                    uint32_t (&pairs)[4][4]) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const auto words = *reinterpret_cast<const Vector<uint32_t, 4>*>(block + word_offset(row));
#pragma unroll
      for (int k = 0; k < 4; ++k) pairs[row][k] = words.at[k];
    }
  }

  __device__ __forceinline__ void add_group(const std::byte* group) {
    uint32_t pairs[4][4];
    if constexpr (kPlain) {
      read_block(group + block_offset(), pairs);
    } else {
      unpack_block(group + block_offset(), pairs);
    }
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
  Tile tile_;
  float sums_[kRows / 8][2][4] = {};
};

}  // namespace lockstep::cuda
