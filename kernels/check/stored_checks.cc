#include "kernels/check/stored_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <numeric>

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
  const double draw = noise({matrix.seed, 3, output, group});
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

}  // namespace

Values StoredMatrix::values() const {
  Values weights;
  for (int output = outputs.first; output < outputs.end(); ++output) {
    for (int input = inputs.first; input < inputs.end(); ++input) {
      const int group = input / form.group;
      const int code = code_at(*this, output, input);
      const double value = form.codes == Quantization::fp8   ? decode(code, 4, 3)
                           : form.codes == Quantization::fp4 ? decode(code, 2, 1)
                                                             : code - zero_at(*this, output, group);
      weights.push_back(value * scale_at(*this, output, group) * row_scale_at(*this, output));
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
  const StoredMatrix stored{shape.form, 1, shape.outputs, shape.inputs};
  const Values weights = stored.values();
  const int64_t inputs = shape.inputs.count;
  // Each row has one size of input and zeros, so rounding it to 8 bits loses nothing.
  Values in;
  for (int row = shape.rows.first; row < shape.rows.end(); ++row) {
    const double size = rounded(2 + noise({4, row}), DType::bfloat16);
    for (int input = shape.inputs.first; input < shape.inputs.end(); ++input)
      in.push_back(size * std::round(1.4 * noise({5, row, input})));
  }
  const DType out_type = shape.unit > 0 ? traits.partial_type : traits.activation_type;
  Values want;
  Values bounds;
  for (int i = 0; i < shape.rows.count * shape.outputs.count; ++i) {
    double sum = 0;
    double bound = 0;
    for (int k = 0; k < inputs; ++k) {
      const double value = in[i / shape.outputs.count * inputs + k];
      const double weight = weights[i % shape.outputs.count * inputs + k];
      sum += value * weight;
      bound +=
          std::abs(value) * (weight_error(weight, traits) + 16 * kFloatError * std::abs(weight));
    }
    want.push_back(sum);
    bounds.push_back(bound + 0x1p-30 * inputs + rounding_error(std::abs(sum) + bound, out_type));
  }

  const auto matrix = backend.pack(stored.source(shape.unit));
  Workbench bench(backend);
  const Rows out = bench.rows({}, out_type, shape.rows.count, shape.outputs.count);
  backend.matmul(
      {.in = bench.rows(in, traits.activation_type, shape.rows.count, shape.inputs.count),
       .weight = matrix.get(),
       .unit = shape.unit,
       .out = out});
  CheckResult result{.values = bench.get(out)};
  result.expect_near("matmul", result.values, want, bounds);
  bench.check_guards(result);
  return result;
}

CheckResult check_stored_embed(Backend& backend, const StoredCase& shape) {
  const StoredMatrix stored{shape.form, 1, shape.outputs, shape.inputs};
  const Values want = stored.values();
  Values bounds;
  for (const double weight : want) bounds.push_back(weight_error(weight, backend.traits()));
  std::vector<int32_t> tokens(shape.outputs.count);
  std::iota(tokens.begin(), tokens.end(), 0);

  const auto table = backend.pack(stored.source(shape.unit));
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
}

}  // namespace lockstep
