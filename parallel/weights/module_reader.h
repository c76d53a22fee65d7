#pragma once

// One module's matrix on its way from a checkpoint to a back end, whatever its format.

#include <functional>
#include <string>
#include <vector>

#include "kernels/matrix_source.h"
#include "parallel/weights/weight_source.h"

namespace lockstep {

/// Writes a rectangle's codes, and the scales of the groups that its inputs fall in. Thread-safe.
using CodeReader = std::function<void(Range rows, Range inputs, const CodedRows& to)>;

/// Reads a matrix [outputs, inputs]: by `read_codes` if its form is a stored one, or else by
/// `read`.
struct ModuleReader {
  WeightForm form;
  TensorReader read;
  CodeReader read_codes;
  bool fp8_activations = false;  ///< The checkpoint was made for them.
};

/// Some rows of a module.
struct ModuleRows {
  ModuleReader reader;
  Range rows;
};

/// The groups that some inputs fall in.
inline Range groups_of(Range inputs, int group) {
  return Range::between(inputs.first / group, (inputs.end() - 1) / group + 1);
}

/// The matrix of these parts, one below the other, with only these inputs. They have one form, and
/// floats have `size` bytes.
MatrixSource stack_rows(std::vector<ModuleRows> parts, Range inputs, int unit, size_t size);

/// Row r is row `first + r * step` of a stored form.
ModuleReader every_nth_row(ModuleReader reader, int first, int step);

/// The values of a stored form, as floats of this type.
ModuleReader dequantized(const ModuleReader& reader, DType type);

/// What `--quantization fp8` holds. Groups count from a row's start, so ranks agree on them.
inline constexpr WeightForm kRoundedFp8{Quantization::fp8, ScaleType::float32, 128};
/// Rounds a matrix of this type, which has so many inputs, to that form.
ModuleReader rounded_to_fp8(TensorReader read, DType type, int inputs);

/// Seeded codes of a stored form, the same however they are sharded, for weights of about 0.02.
ModuleReader random_codes(const std::string& name, WeightForm form);

}  // namespace lockstep
