#pragma once

// The arguments of the operations around attention. Every pointer is to device memory. Any
// dimension may be 0, since a rank's share may be empty.

#include <lockstep/dtype.h>

#include <cstddef>
#include <cstdint>

#include "kernels/attention_args.h"

namespace lockstep {

/// A row-major matrix of activations.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
  int count = 0;
  int width = 0;
  int64_t stride = 0;  ///< Elements from one row to the next.
};

/// A weight matrix [outputs, inputs], in the layout of the back end that packed it.
class Matrix {
 public:
  virtual ~Matrix() = default;
};

/// Writes the table's row for each token that this rank holds, and zeros for any other.
struct EmbedArgs {
  const Matrix* table = nullptr;
  int first_token = 0;  ///< The token of the table's row 0.
  /// A negative entry t stands for `previous_tokens[-1 - t]`, which may be `kNoToken`.
  const int32_t* tokens = nullptr;
  const int32_t* previous_tokens = nullptr;
  Rows out;                 ///< In the partial type.
  float scale = 1;          ///< Multiplies the row, in float32.
  bool accumulate = false;  ///< Adds to `out`, and leaves other tokens' rows as they are.
};

/// `residual = (residual + (update + bias) * update_scale) * residual_scale`, then
/// `out = norm(residual) * weight + norm_bias`.
struct AddNormArgs {
  /// In the partial type, summed over ranks, or in the activation type. Null data adds nothing.
  Rows update;
  const float* bias = nullptr;    ///< Optional.
  Rows residual;                  ///< float32.
  bool first = false;             ///< The residual counts as zero, whatever it holds.
  const float* weight = nullptr;  ///< Without it there is no norm: `out = residual`.
  float epsilon = 0;
  Rows out;                          ///< In the activation type.
  bool centred = false;              ///< LayerNorm, which subtracts the mean, and not RMSNorm.
  const float* norm_bias = nullptr;  ///< Optional.
  /// Optional: what is added is `rms_norm(update + bias) * update_weight`.
  const float* update_weight = nullptr;
  bool replace_residual = false;  ///< The residual becomes `out` too, before that is rounded.
  float update_scale = 1;
  float residual_scale = 1;
};

/// `out = in * transpose(weight) + bias`.
struct MatmulArgs {
  Rows in;  ///< In the activation type.
  const Matrix* weight = nullptr;
  const float* bias = nullptr;  ///< Optional, and never with `unit`.
  /// Above 0, the inputs are one rank's share of a longer sum and `out` is in the partial type. The
  /// share is cut into units of this many inputs (the last may be short), the same units on any
  /// rank count. With no inputs, `out` is zeros.
  int unit = 0;
  Rows out;                 ///< Without `unit`, in the activation type or float32.
  bool accumulate = false;  ///< Only with `unit`: adds to what `out` holds.
  /// Only for a float32 `out` without `unit`: above 0, `out = softcap * tanh(out / softcap)`.
  float softcap = 0;
};

enum class Activation { silu, gelu, gelu_tanh, relu, relu_squared, sigmoid };

/// `out = activation(gate) * up`, all in the activation type. With null data, `up` counts as 1.
struct ActivateArgs {
  Activation activation = Activation::silu;
  Rows gate;
  Rows up;
  Rows out;
};

/// For each token, `scale * cos(angle)` for every pair and then `scale * sin(angle)`, where the
/// angle is the float32 product of its position and the pair's frequency.
struct RotaryAnglesArgs {
  const int32_t* positions = nullptr;
  const float* frequencies = nullptr;
  float scale = 1;
  Rows out;  ///< float32, [tokens, 2 * pairs].
};

/// The type of a rank's part of a mean square, which 16 bits would not do for.
constexpr DType mean_square_type(DType partial_type) {
  return partial_type == DType::float64 ? DType::float64 : DType::float32;
}

/// This rank's part of the mean square of each token's queries, and of its keys, for an all-reduce
/// to complete. A KV head counts on the rank that has its first query head.
struct MeanSquaresArgs {
  Rows qkv;  ///< As below.
  HeadLayout heads;
  int all_query_heads = 0;  ///< Over all ranks.
  void* out = nullptr;      ///< [tokens, 2], in the `mean_square_type`.
};

/// Turns queries in place, and writes the turned keys and the values to the cache. Pair n of a head
/// is its elements (n, n + pairs); elements from 2 * pairs on do not turn. There may be no pairs,
/// and no query heads.
struct RotateAndCacheArgs {
  Rows qkv;  ///< Each row has the query heads, then the key heads, then the value heads.
  HeadLayout heads;
  Rows angles;  ///< From `rotary_angles`.
  /// `block * block_size + offset` for each token. A negative slot is skipped.
  const int64_t* slots = nullptr;
  CacheView cache;
  /// Optional, together: each query and key head first becomes `rms_norm(head) * weight`.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float epsilon = 0;
  /// From `mean_squares`, summed. The two norms then span all heads, and have weights for each.
  const void* mean_squares = nullptr;
  bool value_norm = false;  ///< Beside those two: each value head becomes `rms_norm(head)`.
  /// Above 0, queries are multiplied by `1 + query_growth * ln(1 + position / growth_period)`,
  /// where the division rounds down.
  float query_growth = 0;
  int growth_period = 1;
  const int32_t* positions = nullptr;
};

/// Copies `count` rows of `bytes` each. Row i comes from row `index[i]`, or from row i.
struct CopyRowsArgs {
  const void* from = nullptr;
  size_t from_pitch = 0;
  const int32_t* index = nullptr;
  void* to = nullptr;
  size_t to_pitch = 0;
  int count = 0;
  size_t bytes = 0;
};

struct BlockCopy {
  int32_t from = 0;
  int32_t to = 0;
};

/// Copies blocks in every layer of a pool laid out as [layers, blocks, block_bytes]. No block is
/// both read and written.
struct CopyBlocksArgs {
  void* pool = nullptr;
  int layers = 0;
  int num_blocks = 0;
  size_t block_bytes = 0;
  const BlockCopy* copies = nullptr;
  int count = 0;
};

}  // namespace lockstep
