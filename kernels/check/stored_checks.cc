#include "kernels/check/stored_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/check/self_check.h"
#include "kernels/check/workbench.h"

namespace lockstep {
namespace {

constexpr double kFloatError = 0x1p-24;

bool has_bytes(const WeightForm& form) {
  return form.codes == Quantization::int8 || form.codes == Quantization::fp8;
}

uint8_t draw_code(const WeightForm& form, std::initializer_list<int64_t> key) {
  const auto code = static_cast<uint8_t>((noise(key) + 1) * (has_bytes(form) ? 128 : 8));
  return form.codes == Quantization::fp8 && code % 128 == 127 ? code - 1 : code;
}

/// A small float with a sign bit, from its definition.
double decode(int code, int exponent_bits, int mantissa_bits) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                                 std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
}

uint8_t code_at(const StoredMatrix& matrix, int output, int input) {
  return draw_code(matrix.form, {matrix.seed, 0, output, input});
}

uint8_t zero_at(const StoredMatrix& matrix, int output, int group) {
  if (matrix.form.zeros) return draw_code(matrix.form, {matrix.seed, 1, output, group});
  return has_bytes(matrix.form) ? 128 : 8;
}

float row_scale_at(const StoredMatrix& matrix, int output) {
  if (matrix.form.scales != ScaleType::e4m3) return 1;
  return static_cast<float>((2 + noise({matrix.seed, 2, output})) * 0x1p-13);
}

float scale_at(const StoredMatrix& matrix, int output, int group) {
  const WeightForm& form = matrix.form;
  const double draw = noise({matrix.seed, 3, output / matrix.shared_rows, group});
  const double size = std::exp2(2 * draw - (has_bytes(form) ? 10 : 6));
  switch (form.scales) {
    case ScaleType::e8m0:
      return static_cast<float>(std::exp2(std::round(std::log2(size))));
    case ScaleType::e4m3:
      return static_cast<float>(decode(static_cast<int>((draw + 1) * 63.5), 4, 3));
    case ScaleType::float32:
      return static_cast<float>(size);
    default:
      return static_cast<float>(
          rounded(size, form.scales == ScaleType::float16 ? DType::float16 : DType::bfloat16));
  }
}

/// A GPU multiplies weights in its activation type.
double weight_error(double weight, const BackendTraits& traits) {
  return rounding_error(weight, traits.activation_type) + 2 * kFloatError * std::abs(weight);
}

double input_at(const StoredCase& shape, int row, int input) {
  const double draw = noise({5, row, input});
  // Each row has one size of input and zeros, so rounding it to 8-bit integers loses nothing.
  if (!shape.fp8_activations)
    return rounded(2 + noise({4, row}), DType::bfloat16) * std::round(1.4 * draw);
  // Each 32 start with FP8's largest, and each 128 have a power of two of their own.
  const double code = input % 32 == 0 ? 448 : rounded(std::round(448 * draw), DType::fp8_e4m3);
  return std::ldexp(code, static_cast<int>(std::round(2 * noise({4, row, input / 128}))) - 9);
}

MatrixSource source_of(const StoredMatrix& stored, const StoredCase& shape) {
  MatrixSource source = stored.source(shape.unit);
  source.fp8_activations = shape.fp8_activations;
  return source;
}

}  // namespace

Values StoredMatrix::values() const {
  Values weights;
  for (int output = outputs.first; output < outputs.end(); ++output) {
    double scale = 0;
    int zero = 0;
    for (int input = inputs.first; input < inputs.end(); ++input) {
      if (input == inputs.first || input % form.group == 0) {
        scale = double{scale_at(*this, output, input / form.group)} * row_scale_at(*this, output);
        zero = zero_at(*this, output, input / form.group);
      }
      const int code = code_at(*this, output, input);
      const double value = form.codes == Quantization::fp8   ? decode(code, 4, 3)
                           : form.codes == Quantization::fp4 ? decode(code, 2, 1)
                                                             : code - zero;
      weights.push_back(value * scale);
    }
  }
  return weights;
}

MatrixSource StoredMatrix::source(int unit) const {
  MatrixSource source{outputs.count, inputs.count, {}, form, unit, inputs.first};
  source.read_codes = [matrix = *this, groups = source.groups()](int first, int count,
                                                                 CodedRows to) {
    for (int row = 0; row < count; ++row) {
      const int output = matrix.outputs.first + first + row;
      for (int input = matrix.inputs.first; input < matrix.inputs.end(); ++input)
        *to.codes++ = code_at(matrix, output, input);
      for (int group = groups.first; group < groups.end(); ++group) {
        *to.scales++ = scale_at(matrix, output, group);
        if (matrix.form.zeros) *to.zeros++ = zero_at(matrix, output, group);
      }
      if (matrix.form.scales == ScaleType::e4m3) *to.row_scales++ = row_scale_at(matrix, output);
    }
  };
  return source;
}

CheckResult check_stored_matmul(Backend& backend, const StoredCase& shape) {
  const BackendTraits& traits = backend.traits();
  const StoredMatrix stored{shape.form, 1, shape.outputs, shape.inputs, shape.shared_rows};
  const Values weights = stored.values();
  const int64_t inputs = shape.inputs.count;
  Values in;
  for (int row = shape.rows.first; row < shape.rows.end(); ++row) {
    for (int input = shape.inputs.first; input < shape.inputs.end(); ++input)
      in.push_back(input_at(shape, row, input));
  }
  // Tensor cores add products of FP8 with fewer bits than float32 has.
  const double sum_error = shape.fp8_activations ? 0x1p-11 : 16 * kFloatError;
  Values errors;
  for (const double weight : weights)
    errors.push_back(weight_error(weight, traits) + sum_error * std::abs(weight));
  const DType out_type = shape.unit > 0 ? traits.partial_type : traits.activation_type;
  const size_t count = size_t{1} * shape.rows.count * shape.outputs.count;
  const Values bias = noise(6, shape.outputs.count, DType::fp8_e4m3, shape.bias ? 4 : 0);
  const Values before = shape.accumulate ? noise(7, count, DType::fp8_e4m3, 4) : Values();
  Values want;
  Values bounds;
  for (size_t i = 0; i < count; ++i) {
    double sum = bias[i % shape.outputs.count] + (shape.accumulate ? before[i] : 0);
    double bound = 0;
    const size_t row = i / shape.outputs.count * inputs;
    const size_t output = i % shape.outputs.count * inputs;
    for (int k = 0; k < inputs; ++k) {
      sum += in[row + k] * weights[output + k];
      bound += std::abs(in[row + k]) * errors[output + k];
    }
    want.push_back(sum);
    bounds.push_back(bound + 0x1p-30 * inputs + rounding_error(std::abs(sum) + bound, out_type));
  }

  const auto matrix = backend.pack(source_of(stored, shape));
  Workbench bench(backend);
  const Rows out = bench.rows(before, out_type, shape.rows.count, shape.outputs.count);
  backend.matmul(
      {.in = bench.rows(in, traits.activation_type, shape.rows.count, shape.inputs.count),
       .weight = matrix.get(),
       .bias = shape.bias ? bench.floats(bias) : nullptr,
       .unit = shape.unit,
       .out = out,
       .accumulate = shape.accumulate});
  CheckResult result{.values = bench.get(out)};
  result.expect_near("matmul", result.values, want, bounds);
  bench.check_guards(result);
  return result;
}

CheckResult check_stored_embed(Backend& backend, const StoredCase& shape) {
  const StoredMatrix stored{shape.form, 1, shape.outputs, shape.inputs, shape.shared_rows};
  const Values want = stored.values();
  Values bounds;
  for (const double weight : want) bounds.push_back(weight_error(weight, backend.traits()));
  std::vector<int32_t> tokens(shape.outputs.count);
  std::iota(tokens.begin(), tokens.end(), 0);

  const auto table = backend.pack(source_of(stored, shape));
  Workbench bench(backend);
  const Rows out =
      bench.rows({}, backend.traits().partial_type, shape.outputs.count, shape.inputs.count);
  backend.embed({.table = table.get(), .tokens = bench.put(tokens), .out = out});
  CheckResult result{.values = bench.get(out)};
  result.expect_near("embed", result.values, want, bounds);
  bench.check_guards(result);
  return result;
}

void check_stored_forms(SelfCheck& run) {
  for (const auto& [name, form] : kStoredForms) {
    run(fmt::format("{}, decode", name), check_stored_matmul, {form, {0, 2}, {0, 40}, {0, 288}});
    run(fmt::format("{}, prefill", name), check_stored_matmul,
        {form, {0, 19}, {0, 40}, {64, 192}, 64});
  }
  // Above 256 rows, a GPU turns to its library.
  StoredCase many{kStoredForms[4].form, {0, 264}, {0, 32}, {0, 128}};
  run("unpacked weights, long prefill", check_stored_matmul, many);
  many.shared_rows = 128;
  many.fp8_activations = true;
  for (const auto& [name, group] :
       {std::pair("block", 128), std::pair("channel", WeightForm::kWholeRow)}) {
    many.form = {Quantization::fp8, ScaleType::float32, group};
    run(fmt::format("FP8 by {}, long prefill", name), check_stored_matmul, many);
  }
}

}  // namespace lockstep
