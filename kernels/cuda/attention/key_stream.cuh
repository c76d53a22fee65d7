#pragma once

#include "kernels/cuda/attention/score.cuh"
#include "kernels/cuda/attention/tile.cuh"

namespace lockstep::cuda {

/// The compile-time shape of an attention kernel.
template <typename T, int kHeadDim, int kRowsPerWarp, int kKeysPerTile, int kWarpsPerTile,
          bool kOnlyPlain>
struct FlashShape {
  using Element = T;
  static constexpr int kDim = kHeadDim;  ///< Shorter heads are padded with zeros.
  static constexpr int kWarpRows = kRowsPerWarp;
  static constexpr int kKeys = kKeysPerTile;
  /// The warps that share a stream of tiles: one, or the whole block.
  static constexpr int kTeam = kWarpsPerTile;
  /// Aligned 16-bit tensors, a positive scale, and no score option but the window.
  static constexpr bool kPlain = kOnlyPlain;
  /// The warps that share the same rows, and take turns at every 16 columns of a head.
  static constexpr int kColumnWarps = 1;
};

template <typename Shape>
__device__ __forceinline__ void wait_for_team() {
  if constexpr (Shape::kTeam == 1) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

/// Brings tiles of keys and of values, in turn, through the block table into shared memory. While
/// one tile is in use the next two are on their way, so keys and values are both double-buffered in
/// a ring of only three slots. Tiles that no row keeps are skipped, and other such keys read as 0.
template <typename Shape>
class KeyStream {
  static constexpr int kKeys = Shape::kKeys;
  static constexpr int kWarpKeys = kKeys / Shape::kTeam;
  using KeyTile = Tile<Shape::kDim>;
  static constexpr int kSlotBytes = kKeys * KeyTile::kPitch;

 public:
  static constexpr int kBytes = 3 * kSlotBytes;

  /// Takes tile `turn` of the work's keys, and from there every `stride`th. Commits two groups.
  __device__ __forceinline__ KeyStream(const AttentionParams& params, const Work& work,
                                       std::byte* ring, int turn, int stride)
      : params_(params), work_(work), ring_(ring), stride_(stride * kKeys) {
    plan((work.keys.begin / kKeys + turn) * kKeys);
    request(params.args.cache.keys, 0);
    request(params.args.cache.values, kSlotBytes);
    advance();
  }

  __device__ std::byte* ring_end() const { return ring_ + kBytes; }
  __device__ bool done() const { return current_ >= work_.keys.end; }
  /// Of the tile that `take_keys` gives.
  __device__ int first_key() const { return current_; }

  /// Each of these two ends the team's use of the tile before.
  __device__ __forceinline__ KeyTile take_keys() { return take(params_.args.cache.keys); }
  __device__ __forceinline__ KeyTile take_values() {
    const KeyTile tile = take(params_.args.cache.values);
    advance();
    return tile;
  }

 private:
  __device__ bool sparse() const {
    return !Shape::kPlain && params_.args.score.sparsity.vert_stride > 1;
  }

  __device__ static int first_warp_key() { return warp_index() % Shape::kTeam * kWarpKeys; }
  __device__ int upcoming_lane_key() const {
    return upcoming_ + first_warp_key() + lane_index() % kWarpKeys;
  }

  __device__ __forceinline__ void advance() {
    current_ = upcoming_;
    plan(upcoming_ + stride_);
  }

  /// Finds the next tile to fetch. Its blocks are looked up now, well before they are needed.
  __device__ __forceinline__ void plan(int first_key) {
    upcoming_ = first_key;
    while (sparse() && upcoming_ < work_.keys.end) {
      const int gap = next_sparse_key(params_.args, work_, upcoming_) - upcoming_;
      if (gap < kKeys) break;
      upcoming_ += (gap - kKeys) / stride_ * stride_ + stride_;
    }
    const int key = upcoming_lane_key();
    block_ = -1;
    if (!work_.keys.contains(key)) return;
    if (sparse() && next_sparse_key(params_.args, work_, key) != key) return;
    const int page = params_.block_size.quotient(work_.span.first_slot + key);
    block_ = __ldg(params_.args.batch.block_tables + work_.span.table_offset + page);
  }

  __device__ __forceinline__ void request(const PagedTensor& tensor, int slot) const {
    if (upcoming_ < work_.keys.end) {
      const RowFormat& format = params_.cache_format;
      const int in_block =
          params_.block_size.remainder(work_.span.first_slot + upcoming_lane_key());
      const int64_t element = block_ * tensor.block_stride + in_block * tensor.slot_stride +
                              work_.kv_head * tensor.head_stride;
      const int64_t offset = !Shape::kPlain && format.fp8 ? element : element * 2;
      const RowSource source{static_cast<const std::byte*>(tensor.data) + (block_ < 0 ? 0 : offset),
                             block_ >= 0};
      const KeyTile tile{ring_ + slot};
      if constexpr (Shape::kPlain) {
        copy_aligned_rows<kWarpKeys, false>(tile, first_warp_key(), source, format.bytes);
      } else {
        copy_rows<kWarpKeys>(tile, first_warp_key(), source, format);
      }
    }
    ptx::commit_copies();
  }

  __device__ __forceinline__ KeyTile take(const PagedTensor& tensor) {
    const KeyTile tile{ring_ + slot_};
    ptx::wait_copies<1>();
    if (!Shape::kPlain && params_.cache_format.fp8) {
      widen_rows<kWarpKeys>(tile, first_warp_key(),
                            Fp8Widener<typename Shape::Element>(params_.args.cache.dtype));
    }
    wait_for_team<Shape>();
    request(tensor, (slot_ == 0 ? kBytes : slot_) - kSlotBytes);
    slot_ = slot_ + kSlotBytes == kBytes ? 0 : slot_ + kSlotBytes;
    return tile;
  }

  const AttentionParams& params_;
  const Work& work_;
  std::byte* ring_;
  int stride_;
  int slot_ = 0;  ///< In bytes.
  int current_ = 0;
  int upcoming_ = 0;
  int block_ = -1;  ///< Of this lane's key in the upcoming tile, or -1 not to read it.
};

}  // namespace lockstep::cuda
