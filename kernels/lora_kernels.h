#pragma once

// The products of LoRA adapters: `out += scale * B * (A * in)`, each row with its own adapter.
// Which adapter that is, and its shape, are read from device memory when the work runs. So a
// recorded step serves any mix of them.

#include <cstddef>
#include <cstdint>

#include "core/range.h"
#include "kernels/layer_args.h"

namespace lockstep {

inline constexpr int kLoraTileRows = 8;
inline constexpr int kLoraRankStep = 4;
inline constexpr int kLoraInputStep = 16;
inline constexpr int kLoraPanel = 64;
inline constexpr int kMostLoraRank = 512;

/// What one adapter adds to a run of a linear layer's outputs. Its matrices are padded with zeros.
struct LoraPart {
  // Bytes from the start of the adapter's slot.
  int64_t a = 0;     ///< [rank, inputs up to a multiple of `kLoraInputStep`].
  int64_t b = 0;     ///< [panels of outputs, rank, kLoraPanel].
  int32_t rank = 0;  ///< A multiple of `kLoraRankStep`. With 0, it adds nothing.
  float scale = 0;
  Range outputs;
};

/// Rows of a step that have the same adapter.
struct LoraTile {
  int32_t slot = -1;  ///< -1 if they have none.
  int32_t count = 0;
  int32_t rows[kLoraTileRows] = {};
};

struct LoraArgs {
  /// Each slot begins with a `LoraPart` for every part of the model, in the same order.
  const std::byte* slots = nullptr;
  size_t slot_bytes = 0;
  DType weight_type = DType::float32;
  const LoraTile* tiles = nullptr;  ///< Each row is in one.
  int tile_count = 0;
  Range parts;       ///< This layer's.
  int max_rank = 0;  ///< A multiple of `kLoraRankStep`.
  int widest = 0;    ///< The most outputs of any of those parts.

  Rows in;  ///< In the activation type.
  /// Above 0, the inputs are a share of a longer sum, cut as in `MatmulArgs`. Then `low` and `out`
  /// are float64, and hold sums on the grid.
  int unit = 0;
  Rows low;  ///< `max_rank` for each part. Without `unit`, float32.
  Rows out;  ///< Without `unit`, in the activation type or float32.
};

/// A row's bits do not depend on the other rows, nor on its place in a tile.
class LoraKernels {
 public:
  virtual ~LoraKernels() = default;

  /// `low = in * transpose(A)`. With `unit`, all else in `low` becomes 0, so that ranks can sum it.
  virtual void shrink(const LoraArgs& args) = 0;
  /// `out += scale * low * transpose(B)`. It leaves what no adapter changes as it is.
  virtual void expand(const LoraArgs& args) = 0;
};

}  // namespace lockstep
