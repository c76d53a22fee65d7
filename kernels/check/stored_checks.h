#pragma once

// Weights in the forms that checkpoints store, against their values in float64.

#include <array>
#include <string_view>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

struct NamedForm {
  std::string_view name;
  WeightForm form;
};

/// One for each kind of code and of scale.
inline constexpr std::array<NamedForm, 7> kStoredForms = {{
    {"FP8 by block", {Quantization::fp8, ScaleType::float32, 128}},
    {"int8 by channel", {Quantization::int8, ScaleType::bfloat16, WeightForm::kWholeRow}},
    {"int8 with zeros", {Quantization::int8, ScaleType::float16, 64, true}},
    {"symmetric int4", {Quantization::int4, ScaleType::bfloat16, 32}},
    {"int4 with zeros", {Quantization::int4, ScaleType::float16, 128, true}},
    {"MXFP4", {Quantization::fp4, ScaleType::e8m0, 32}},
    {"NVFP4", {Quantization::fp4, ScaleType::e4m3, 16}},
}};

/// A part of an endless matrix of random codes and scales, whose weights are below 1 or so.
struct StoredMatrix {
  WeightForm form;
  int64_t seed = 0;
  Range outputs;
  Range inputs;
  int shared_rows = 1;  ///< Runs of so many outputs have the same scales.

  Values values() const;
  MatrixSource source(int unit) const;
};

struct StoredCase {
  WeightForm form;
  Range rows;
  Range outputs;
  Range inputs;  ///< They start with a unit, or at 0.
  int unit = 0;
  int shared_rows = 1;
  bool bias = false;
  bool accumulate = false;
  bool fp8_activations = false;  ///< The inputs are then ones that lose nothing by it.
};

CheckResult check_stored_matmul(Backend& backend, const StoredCase& shape);
/// Looks up every row of the matrix. `rows` is not used.
CheckResult check_stored_embed(Backend& backend, const StoredCase& shape);

}  // namespace lockstep
