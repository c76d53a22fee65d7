#pragma once

// One thread block's part of a quantised matmul, or of an expert's. Each warp multiplies a panel of
// weights by the block's rows of activations. The weights are the tensor cores' 16-row operand, so
// that a batch of few rows wastes little.
//
// Those cores do not mind in what order the inputs come, if both operands agree. So lane 4 g + t
// takes inputs 8 t to 8 t + 7 of a group, of the panel's rows 4 g to 4 g + 3 and of activation row
// g. Each of those is 16 bytes in a run, and needs no shuffling.
//
// A stored scale may have more bits than a 16-bit weight could keep. So the cores multiply the
// exact `code - zero`, and the scale multiplies each block's sums in float32.

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/quantized/panel_reader.cuh"
#include "kernels/cuda/quantized/product_params.cuh"
#include "kernels/cuda/quantized/unpack.cuh"

namespace lockstep::cuda {

/// One of a block's sums, after `share_sums`.
inline constexpr int kSumPitch = kProductOutputs + 4;
__device__ __forceinline__ float& shared_sum(int row, int output) {
  return reinterpret_cast<float*>(shared_memory())[row * kSumPitch + output];
}

/// The i-th of the block's rows of which a lane has sums.
__device__ __forceinline__ int lane_row(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

/// In place of a quantised format: dense rows of 16-bit weights.
struct PlainWeights {
  static constexpr int kBits = 16;
  static constexpr int kWords = quantized::kGroup / 2;
};

/// Which of a product's rows and outputs a block has.
struct GridTile {
  __device__ static int first_row(int rows) { return static_cast<int>(blockIdx.x) * rows; }
  __device__ static int output_block() { return static_cast<int>(blockIdx.y); }
  /// The row of the inputs that holds one of the product's.
  __device__ static int source_of(int row) { return row; }
};

/// `Format` is `PlainWeights`, or comes from `with_code_width`.
template <typename T, typename Format, int kRows, typename Tile = GridTile>
class BlockProduct {
  static constexpr bool kPlain = std::is_same_v<Format, PlainWeights>;
  static constexpr int kStages = 4;
  static constexpr int kRowBytes = quantized::kGroup * sizeof(T);
  /// The spare row puts the two groups' copies of a row in different banks.
  static constexpr int kInputBytes = (kRows + 1) * kRowBytes;
  static constexpr int kLaneWords = Format::kWords / 4;
  /// The most: a float32 scale and a zero for each row, or with 4-bit codes two such scales.
  static constexpr int kHeaderBytes = kPlain ? 0 : quantized::kPanel * (Format::kBits == 8 ? 5 : 8);
  static constexpr int kBlockBytes = kHeaderBytes + kLaneWords * kWarpSize * 16;
  static constexpr int kGroupBytes = kInputBytes + kProductWarps * kBlockBytes;
  static constexpr int kRowsAtOnce = kProductThreads / (4 * kStageGroups);
  /// The rows of activations that a thread helps to copy.
  static constexpr int kOwnRows = kRows / kRowsAtOnce;
  using Words = Vector<uint32_t, 4>;

 public:
  static constexpr int kSharedBytes = kStages * kStageGroups * kGroupBytes;
  static_assert(kRows * kSumPitch * sizeof(float) <= kSharedBytes);

  __device__ explicit BlockProduct(const ProductParams& params, Tile tile = {})
      : params_(params), tile_(tile), unpacker_(params.layout) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      sources_[i] = own_row(i) < row_count() ? tile_.source_of(first_row() + own_row(i)) : -1;
  }

  __device__ __forceinline__ void add_stages(int first, int end) {
    add_stages(first, end, [] {});
  }

  template <typename AfterGroup>
  __device__ __forceinline__ void add_stages(int first, int end, AfterGroup after_group) {
    const quantized::Layout& layout = params_.layout;
    const int blocks = panel() < layout.panels ? layout.blocks : 0;
    PanelReader reader(layout, first * kStageGroups);
    HeaderCount headers = reader.headers;
#pragma unroll 1
    for (int stage = first - (kStages - 1); stage < end; ++stage) {
      ptx::wait_copies<kStages - 2>();
      __syncthreads();
      if (const int ahead = stage + kStages - 1; ahead < end) {
        if constexpr (kPlain) {
          fetch_plain_weights(ahead);
        } else {
#pragma unroll
          for (int i = 0; i < kStageGroups; ++i) {
            if (const int block = ahead * kStageGroups + i; block < blocks)
              fetch_block(place_of(ahead, i) + block_offset(), block, reader);
          }
        }
        fetch_inputs(ahead);
      }
      ptx::commit_copies();
      if (stage < first) continue;
#pragma unroll 1
      for (int i = 0; i < kStageGroups && stage * kStageGroups + i < blocks; ++i) {
        if constexpr (kPlain) {
          add_plain_group(place_of(stage, i));
        } else {
          add_group(place_of(stage, i), headers.due);
          headers.advance(layout);
        }
        after_group();
      }
    }
  }

  /// Calls `visit(i, sum)` for the thread's output `i % 4` of `lane_row(i / 4)`, and starts afresh.
  template <typename Visitor>
  __device__ __forceinline__ void take_sums(Visitor visit) {
    Vector<float, 4> scales = {{1, 1, 1, 1}};
    if constexpr (!kPlain) scales = row_scales_of(params_.layout, params_.weights, panel());
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float& sum = sums_[i / 8][i / 2 % 2][i % 2 * 2 + i / 4 % 2];
      visit(i, kPlain ? sum : __fmul_rn(sum, scales.at[i % 4]));
      sum = 0;
    }
  }

  /// Lets any thread read any of the block's sums with `shared_sum`.
  __device__ __forceinline__ void share_sums() const {
    Vector<float, 4> scales = {{1, 1, 1, 1}};
    if constexpr (!kPlain) scales = row_scales_of(params_.layout, params_.weights, panel());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const auto& sums = sums_[i / 2];
      const int odd = i % 2;
      const int row = lane_row(i);
      *reinterpret_cast<float4*>(&shared_sum(row, thread_index() / 4 * 4)) = {
          sums[0][odd] * scales.at[0], sums[0][2 + odd] * scales.at[1], sums[1][odd] * scales.at[2],
          sums[1][2 + odd] * scales.at[3]};
    }
    __syncthreads();
  }

  /// Calls `visit(row, output, sum)`, with a warp's lanes on neighbouring outputs.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_sum(Visitor visit) const {
    share_sums();
    const int output = tile_.output_block() * kProductOutputs + thread_index();
    const int rows = row_count();
    if (output >= params_.layout.outputs) return;
    for (int row = 0; row < rows; ++row) {
      visit(first_row() + row, output, shared_sum(row, thread_index()));
    }
  }

 private:
  __device__ int first_row() const { return tile_.first_row(kRows); }
  __device__ int row_count() const { return min(int{kRows}, params_.args.in.count - first_row()); }
  __device__ static int own_row(int i) {
    return i * kRowsAtOnce + thread_index() / (4 * kStageGroups);
  }
  __device__ int panel() const { return tile_.output_block() * kProductWarps + warp_index(); }

  __device__ static std::byte* place_of(int stage, int group) {
    return shared_memory() + ((stage & (kStages - 1)) * kStageGroups + group) * kGroupBytes;
  }

  __device__ static int block_offset() { return kInputBytes + warp_index() * kBlockBytes; }

  /// In shared memory, a block's words are in the order in which lanes read them.
  __device__ static int word_offset(int word) {
    return kHeaderBytes + (word * kWarpSize + lane_index()) * 16;
  }

  __device__ __forceinline__ void fetch_block(std::byte* to, int block, PanelReader& reader) const {
    const quantized::Layout& layout = params_.layout;
    const int lane = lane_index();
    const unsigned own = lane * 16;
    const bool has_header = reader.headers.due && lane * 16 < layout.header_bytes;
    if (unpacker_.is_in_rows()) {
      // Row 4 g + r goes to place 8 r + g, so that the lanes read from different banks.
      const Fp8Rows rows{layout};
      const int output = panel() * quantized::kPanel;
      const int input = block * quantized::kGroup;
      if (has_header)
        ptx::copy_async(to + own, params_.weights + rows.scale_at(output, input) + own, true);
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word) {
        const int row = lane % 16 / 2 * 4 + 2 * word + lane / 16;
        ptx::copy_async(to + word_offset(word),
                        params_.weights + rows.code_at(output + row, input + lane % 2 * 16), true);
      }
    } else {
      const std::byte* from = params_.weights + panel() * layout.panel_bytes;
      if (has_header) ptx::copy_async(to + own, from + (reader.header + own), true);
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word)
        ptx::copy_async(to + word_offset(word), from + (reader.codes + unpacker_.offset_of(word)),
                        true);
    }
    reader.advance(layout);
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
      const Range span = span_of(layout, stage * kStageGroups + i);
      const int input = span.first + lane_index() % 4 * kWide;
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int count = first + row < layout.outputs ? span.end() - input : 0;
        const int64_t at = count > 0 ? int64_t{first + row} * layout.inputs + input : 0;
        std::byte* to = place_of(stage, i) + block_offset() + word_offset(row);
        fetch(reinterpret_cast<uint16_t*>(to), weights + at, count);
      }
    }
  }

  /// Short groups are filled with zeros. Rows past the last hold anything, and spoil only their
  /// sums.
  __device__ __forceinline__ void fetch_inputs(int stage) const {
    if (sources_[0] < 0) return;
    const int own_group = thread_index() / 4 % kStageGroups;
    const int within = thread_index() % 4 * kWide;
    const Range span = span_of(params_.layout, stage * kStageGroups + own_group);
    const int count = span.count - within;
    const int first = count > 0 ? span.first + within : 0;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (sources_[i] < 0) return;
      std::byte* to = place_of(stage, own_group) + own_row(i) * kRowBytes;
      fetch(reinterpret_cast<uint16_t*>(to) + within,
            row_start<uint16_t>(params_.args.in, sources_[i]) + first, count);
    }
  }

  /// Visits runs of 8 rows, and leaves out the second half of them if it has no rows.
  template <typename Visitor>
  __device__ __forceinline__ void for_each_tile(Visitor visit) const {
#pragma unroll
    for (int tile = 0; tile < kRows / 16; ++tile) visit(tile);
    if (row_count() <= kRows / 2) return;
#pragma unroll
    for (int tile = kRows / 16; tile < kRows / 8; ++tile) visit(tile);
  }

  __device__ static Words words_at(const std::byte* group, int word) {
    return *reinterpret_cast<const Words*>(group + block_offset() + word_offset(word));
  }

  __device__ __forceinline__ void add_plain_group(const std::byte* group) {
    LanePairs pairs;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const Words words = words_at(group, row);
#pragma unroll
      for (int k = 0; k < 4; ++k) pairs[row][k] = words.at[k];
    }
    for_each_tile([&](int tile) { multiply(pairs, group, tile, sums_[tile]); });
  }

  __device__ __forceinline__ void add_group(const std::byte* group, bool has_header) {
    Words words[kLaneWords];
    if (unpacker_.is_in_rows()) {
      unpacker_.read_rows(group + block_offset() + kHeaderBytes + lane_index() * 8, kWarpSize * 8,
                          words);
    } else {
#pragma unroll
      for (int word = 0; word < kLaneWords; ++word) words[word] = words_at(group, word);
    }
    if (has_header) unpacker_.read_header(group + block_offset());
    LanePairs pairs;
    unpacker_.unpack(words, pairs);
    if (!unpacker_.leaves_scales())
      return for_each_tile([&](int tile) { multiply(pairs, group, tile, sums_[tile]); });
    for_each_tile([&](int tile) {
      float bare[2][4] = {};
      multiply(pairs, group, tile, bare);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums_[tile][i / 4][i % 4];
        sum = fmaf(bare[i / 4][i % 4], unpacker_.scale(i / 2), sum);
      }
    });
  }

  /// Adds the products with 8 rows of activations.
  __device__ __forceinline__ static void multiply(const LanePairs& pairs, const std::byte* group,
                                                  int tile, float (&sums)[2][4]) {
    const Words in = reinterpret_cast<const Words*>(group)[tile * kWarpSize + lane_index()];
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
#pragma unroll
      for (int row = 0; row < 4; row += 2) {
        const uint32_t weights[4] = {pairs[row][k], pairs[row + 1][k], pairs[row][k + 1],
                                     pairs[row + 1][k + 1]};
        ptx::mma<T>(sums[row / 2], weights, in.at[k], in.at[k + 1]);
      }
    }
  }

  const ProductParams& params_;
  Tile tile_;
  Unpacker<T, Format> unpacker_;
  int sources_[kOwnRows];  ///< Negative past the last row.
  float sums_[kRows / 8][2][4] = {};
};

/// For codes of up to so many bits.
template <typename T, int kRows>
int shared_bytes_for(int bits) {
  if (bits == 4) return BlockProduct<T, quantized::Codes<4>, kRows>::kSharedBytes;
  if (bits == 8) return BlockProduct<T, quantized::Codes<8>, kRows>::kSharedBytes;
  return BlockProduct<T, PlainWeights, kRows>::kSharedBytes;
}

}  // namespace lockstep::cuda
