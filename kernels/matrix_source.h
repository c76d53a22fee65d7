#pragma once

// How weights reach a back end. Kernels know these few forms, and no checkpoint's format.

#include <cstdint>
#include <functional>

#include "core/range.h"

namespace lockstep {

/// What a weight's code is: an unsigned integer, an E4M3 number or an E2M1 number.
enum class Quantization { none, int8, int4, fp8, fp4 };

/// What a scale is held as. With `own`, the back end chooses integer codes and their scales for the
/// numbers that it reads. With `e4m3`, each row has one more scale, in float32.
enum class ScaleType { own, float32, float16, bfloat16, e8m0, e4m3 };

/// A weight is `(code - zero) * (scale * row_scale)` in float32, with the scale and zero of its
/// group of inputs. Without `zeros`, an integer's zero is 8 or 128.
struct WeightForm {
  static constexpr int kWholeRow = 1 << 30;

  Quantization codes = Quantization::none;
  ScaleType scales = ScaleType::own;
  int group = 32;  ///< Any size works, but only 16 for FP4 and multiples of 32 waste no room.
  bool zeros = false;

  /// The codes come from the source, and stay as they are.
  constexpr bool is_stored() const { return scales != ScaleType::own; }
  bool operator==(const WeightForm&) const = default;
};

/// Host memory for some rows of a stored form, each part dense.
struct CodedRows {
  uint8_t* codes = nullptr;     ///< [rows, inputs], one in each byte.
  float* scales = nullptr;      ///< [rows, groups], each exactly a value of the form's type.
  uint8_t* zeros = nullptr;     ///< [rows, groups], if the form has them.
  float* row_scales = nullptr;  ///< [rows], if the form has them.
};

/// A weight matrix that a back end reads a few rows at a time, so that no whole copy is needed.
/// Many threads may call its readers at once.
struct MatrixSource {
  int outputs = 0;
  int inputs = 0;
  /// Writes rows to host memory, densely and in the weight type.
  std::function<void(int first_row, int count, void* to)> read;
  WeightForm form;
  /// The `MatmulArgs::unit` that it will be used with.
  int unit = 0;

  // For a stored form, in place of `read`.
  /// In the whole matrix, from whose start the groups count. It is 0, or starts a unit.
  int first_input = 0;
  std::function<void(int first_row, int count, const CodedRows& to)> read_codes;
  /// The checkpoint was made for it, so a GPU may round what multiplies FP8 codes to FP8 too.
  bool fp8_activations = false;

  /// The groups that these inputs fall in.
  Range groups() const {
    const int end = inputs > 0 ? (first_input + inputs - 1) / form.group + 1 : 0;
    return Range::between(inputs > 0 ? first_input / form.group : 0, end);
  }
};

}  // namespace lockstep
