#pragma once

// The operations of the layers that keep a recurrent state: the gated delta-net, and Mamba 2, whose
// C, B and x are the queries, keys and values here. Every pointer is to device memory.

#include <cstdint>

#include "core/arithmetic.h"
#include "kernels/backend.h"

namespace lockstep {

/// Of the convolution. A shorter one starts with zeros.
inline constexpr int kTaps = 4;
inline constexpr int kLargestStateKey = 256;

/// One rank's heads. Value head h uses key head `(first_head + h) / group - first_head / group`.
struct StateHeads {
  int value_heads = 0;
  int key_heads = 0;
  int group = 1;       ///< Value heads a key head, in the whole model.
  int first_head = 0;  ///< The global index of local value head 0.
  int key_dim = 0;
  int value_dim = 0;

  int key_width() const { return key_heads * key_dim; }
  int value_width() const { return value_heads * value_dim; }
  /// The queries, the keys and the values.
  int channels() const { return 2 * key_width() + value_width(); }

  // A layer's state is the convolution's last inputs and then each head's matrix, in floats. The
  // order inside each is the back end's own.
  int tail_size() const { return round_up((kTaps - 1) * channels(), 4); }
  int matrix_size() const { return round_up(key_dim, 4) * value_dim; }
  int64_t state_size() const { return tail_size() + int64_t{value_heads} * matrix_size(); }
};

/// How a back end orders the floats of a layer's state.
struct StateOrder {
  /// The convolution's inputs are [kTaps - 1, channels] for each run of so many channels.
  int channel_tile = 1 << 30;
  int strip = 1;         ///< A matrix is [keys, columns] for each run of so many value columns.
  int key_multiple = 4;  ///< To which its keys are padded.
};

/// One layer's part of the states in a pool of [slabs, blocks, piece] floats. A sequence's state
/// fills each slab of its table's first block, then of the second, and so on.
struct StateView {
  float* pool = nullptr;
  int slabs = 0;
  int num_blocks = 0;
  int piece = 0;  ///< A multiple of 4, as `first` is.
  int first = 0;  ///< Where the layer starts in a sequence's state.
};

/// A run of one sequence's tokens. Its two tables are the same, or share no block.
struct StateSpan {
  int32_t first_row = 0;
  int32_t count = 0;  ///< With 0, nothing is read or written.
  int32_t from = -1;  ///< Where the table of the state before starts. With -1, it is all zeros.
  int32_t to = -1;    ///< And of the state after. With -1, it is dropped.
  /// So many of its last tokens, fewer than all, are left out of the state after.
  int32_t drafts = 0;
};

struct StateBatch {
  const StateSpan* spans = nullptr;
  const int32_t* block_tables = nullptr;
  int count = 0;
  int longest = 0;  ///< No span has more tokens.
};

/// `out[t] = silu(bias + sum of weights[j] * in[t - (kTaps - 1) + j])`, channel by channel.
struct ConvolveArgs {
  Rows in;                         ///< In the activation type.
  const float* weights = nullptr;  ///< [kTaps, channels]
  const float* bias = nullptr;     ///< Optional.
  StateView state;
  StateBatch batch;
  Rows out;  ///< float32.
};

/// For each token, a head has `dt = clamp(softplus(a + step_bias))` and `S *= exp(rate * dt)`. Then
enum class StateRule {
  delta,  ///< `S += k (v - k S) sigmoid(b)`, giving `q S / sqrt(key_dim)`, for unit q and k.
  mamba,  ///< `S += k v dt`, giving `q S + skip * v`.
};

/// Replaces each token's values with what the rule gives. Its queries and keys may be lost.
struct ScanArgs {
  StateRule rule = StateRule::delta;
  StateHeads heads;
  Rows qkv;    ///< float32, from `convolve`.
  Rows gates;  ///< float32: a for each head, and then for the delta rule b for each.
  // One for each head.
  const float* step_bias = nullptr;
  const float* rate = nullptr;
  const float* skip = nullptr;
  float least_step = 0;
  float most_step = 0;
  StateView state;
  StateBatch batch;
};

/// `values *= silu(gate)`, and each head's sum of squares.
struct GateHeadsArgs {
  StateHeads heads;
  Rows values;                  ///< float32.
  Rows gate;                    ///< In the activation type.
  bool squares_before = false;  ///< They are of the values as they came.
  /// In the `mean_square_type`, over the heads of all ranks. Other ranks' get 0, so an all-reduce
  /// rounds nothing.
  Rows squares;
};

/// `out = rms_norm(values) * weight`, where each norm spans a run of the whole model's heads.
struct NormHeadsArgs {
  StateHeads heads;
  Rows values;
  Rows squares;  ///< From `gate_heads`.
  int heads_per_norm = 1;
  const float* weight = nullptr;  ///< One for each column.
  float epsilon = 0;
  Rows out;  ///< In the activation type.
};

/// Rows that are in no span may hold anything, before and after.
class StateKernels {
 public:
  virtual ~StateKernels() = default;

  virtual void convolve(const ConvolveArgs& args) = 0;
  virtual void scan(const ScanArgs& args) = 0;
  virtual void gate_heads(const GateHeadsArgs& args) = 0;
  virtual void norm_heads(const NormHeadsArgs& args) = 0;
  virtual StateOrder state_order() const { return {}; }
};

}  // namespace lockstep
