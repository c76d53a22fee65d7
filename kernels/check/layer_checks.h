#pragma once

// Each function runs one operation on seeded inputs and compares it with float64. A `gap` is the
// number of unused elements after each row.

#include <optional>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

/// Tokens fall inside and outside the table, and some refer to the previous step's.
struct EmbedCase {
  int tokens = 0;
  int table_rows = 0;
  int width = 0;
  int first_token = 0;
  int gap = 0;
  float scale = 1;
  bool accumulate = false;
  Quantization quantization = Quantization::none;  ///< See `MatmulCase`.
};
CheckResult check_embed(Backend& backend, const EmbedCase& shape);

struct AddNormCase {
  int rows = 0;
  int width = 0;
  bool bias = false;
  bool first = false;
  int gap = 0;
  bool no_update = false;
  bool update_weight = false;
  bool centred = false;
  bool norm_bias = false;
  bool replace_residual = false;
  double mean = 0;  ///< Of the residual.
  bool no_norm = false;
  bool narrow_update = false;  ///< In the activation type.
  float update_scale = 1;
  float residual_scale = 1;
};
CheckResult check_add_norm(Backend& backend, const AddNormCase& shape);

/// A part of one endless product, which starts at the three `first_` indices.
struct MatmulCase {
  int rows = 0;
  int inputs = 0;
  int outputs = 0;
  bool bias = false;
  bool float32_out = false;
  int unit = 0;
  int gap = 0;
  bool accumulate = false;
  float softcap = 0;
  int first_row = 0;
  int first_input = 0;
  int first_output = 0;
  /// The numbers are then ones that lose nothing by it. Sizes and units are multiples of 32 inputs.
  Quantization quantization = Quantization::none;
};
CheckResult check_matmul(Backend& backend, const MatmulCase& shape);

struct ActivateCase {
  Activation activation = Activation::silu;
  int rows = 0;
  int width = 0;
  int gap = 0;
  double range = 6;  ///< Of the gate's values.
  bool gated = true;
};
CheckResult check_activate(Backend& backend, const ActivateCase& shape);

struct RotaryAnglesCase {
  int tokens = 0;
  int pairs = 0;
  int max_position = 4096;
  float scale = 1;
  int gap = 0;
};
CheckResult check_rotary_angles(Backend& backend, const RotaryAnglesCase& shape);

/// The pool's layout is the back end's own, so the check reads it back through `attend`. Every
/// fourth token has a negative slot.
struct RotateAndCacheCase {
  int tokens = 0;
  int group = 2;
  int kv_heads = 2;
  int head_dim = 64;
  int pairs = 32;
  int block_size = 16;
  std::optional<DType> cache_type;  ///< By default the weight type.
  int gap = 0;
  bool queries = true;
  bool head_norms = false;
  bool across_heads = false;  ///< With `head_norms`: they span all heads, through `mean_squares`.
  bool value_norm = false;
  float query_growth = 0;
};
CheckResult check_rotate_and_cache(Backend& backend, const RotateAndCacheCase& shape);

struct CopyRowsCase {
  int count = 0;
  size_t bytes = 0;
  bool indexed = false;
  size_t gap = 0;
};
CheckResult check_copy_rows(Backend& backend, const CopyRowsCase& shape);

struct CopyBlocksCase {
  int layers = 0;
  int copies = 0;
  size_t block_bytes = 0;
};
CheckResult check_copy_blocks(Backend& backend, const CopyBlocksCase& shape);

}  // namespace lockstep
