#include "kernels/check/layer_checks.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <span>

#include "core/dtype.h"
#include "kernels/check/workbench.h"
#include "kernels/quantized/format.h"

namespace lockstep {
namespace {

constexpr double kFloatError = 0x1p-24;

/// Exact values, and how far from each the arithmetic before the last rounding may stray.
struct Expected {
  Values values;
  Values slack;

  void add(double value, double allowed) {
    values.push_back(value);
    slack.push_back(allowed);
  }

  void compare(std::string_view what, const Rows& rows, Workbench& bench, CheckResult& result) {
    for (size_t i = 0; i < values.size(); ++i) slack[i] += rounding_error(values[i], rows.dtype);
    result.values = bench.get(rows);
    result.expect_near(what, result.values, values, slack);
  }

  CheckResult finish(std::string name, const Rows& out, Workbench& bench) {
    CheckResult result{.name = std::move(name)};
    compare("out", out, bench, result);
    bench.check_guards(result);
    return result;
  }
};

int pick(int below, int64_t seed, int64_t index) {
  return static_cast<int>((noise({seed, index}) + 1) / 2 * below);
}

/// Sums that another operation left, or blanks if there is nothing to add to.
Values earlier_sums(bool accumulate, size_t count) {
  return accumulate ? noise(9, count, DType::fp8_e4m3) : Values();
}

constexpr float kEpsilon = 1e-2F;

/// Returns the factor that it scaled by.
double normalise(std::span<double> row, bool centred) {
  const auto width = static_cast<double>(row.size());
  const double mean = centred ? std::accumulate(row.begin(), row.end(), 0.0) / width : 0;
  for (double& x : row) x -= mean;
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double factor = 1 / std::sqrt(squares / width + kEpsilon);
  for (double& x : row) x *= factor;
  return factor;
}

Values part_of_matrix(int64_t seed, int first_row, int rows, int first_column, int columns,
                      DType type) {
  Values values;
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < columns; ++c) {
      values.push_back(noise({seed, first_row + r, first_column + c}));
    }
  }
  return rounded(std::move(values), type);
}

/// Moves numbers from [-1, 1] to the codes of a type, with both extremes in each group. Groups
/// differ in scale, by powers of two. So quantising them is exact, and 16-bit types hold them.
Values on_grid(Values values, Quantization type) {
  if (type == Quantization::none) return values;
  const double lowest = type == Quantization::int8 ? -127 : -6;
  const double highest = type == Quantization::int8 ? 127 : 9;
  const double largest_step = type == Quantization::int8 ? 0x1p-7 : 0x1p-3;
  for (int64_t first = 0; first < std::ssize(values); first += quantized::kGroup) {
    const auto group = std::span(values).subspan(first, quantized::kGroup);
    const auto [low, high] = std::ranges::minmax_element(group);
    *low = -1;
    *high = 1;
    const double step = largest_step / (1 << pick(3, 4, first));
    for (double& x : group) x = step * std::round(std::lerp(lowest, highest, (x + 1) / 2));
  }
  return values;
}

std::unique_ptr<Matrix> pack(Backend& backend, const Values& weights, int outputs, int inputs,
                             Quantization quantization, int unit = 0) {
  const DType type = backend.traits().weight_type;
  const auto read = [&](int64_t first_row, int64_t count, void* to) {
    convert(weights.data() + first_row * inputs, DType::float64, to, type, count * inputs);
  };
  return backend.pack({outputs, inputs, read, {quantization}, unit});
}

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::silu:
      return x / (1 + std::exp(-x));
    case Activation::gelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::sigmoid:
      return 1 / (1 + std::exp(-x));
    case Activation::relu_squared:
      return x > 0 ? x * x : 0;
    default:
      return std::max(x, 0.0);
  }
}

std::vector<uint8_t> noise_bytes(int64_t seed, size_t count) {
  std::vector<uint8_t> bytes(count);
  for (int64_t i = 0; i < std::ssize(bytes); ++i) bytes[i] = pick(256, seed, i);
  return bytes;
}

CheckResult compare_bytes(std::string name, const uint8_t* device, const std::vector<uint8_t>& want,
                          Workbench& bench) {
  CheckResult result{.name = std::move(name)};
  const std::vector<uint8_t> got = bench.get(device, want.size());
  result.expect_near("bytes", {got.begin(), got.end()}, {want.begin(), want.end()}, 0);
  bench.check_guards(result);
  return result;
}

}  // namespace

CheckResult check_embed(Backend& backend, const EmbedCase& shape) {
  const BackendTraits& traits = backend.traits();
  const Values table =
      on_grid(part_of_matrix(1, 0, shape.table_rows, 0, shape.width, traits.weight_type),
              shape.quantization);
  const int end = shape.first_token + shape.table_rows;
  const std::vector<int32_t> previous = {shape.first_token, kNoToken, end, std::max(end - 1, 0)};
  const Values before = earlier_sums(shape.accumulate, shape.tokens * shape.width);
  std::vector<int32_t> tokens;
  Expected want;
  for (int t = 0; t < shape.tokens; ++t) {
    tokens.push_back(t % 3 == 2 ? -1 - t / 3 % 4 : pick(end + 2, 2, t));
    const int row = (tokens[t] < 0 ? previous[-1 - tokens[t]] : tokens[t]) - shape.first_token;
    const bool held = row >= 0 && row < shape.table_rows;
    for (int c = 0; c < shape.width; ++c) {
      const double value = held ? shape.scale * table[row * shape.width + c] : 0;
      want.add(value + (shape.accumulate ? before[t * shape.width + c] : 0),
               2 * kFloatError * std::abs(value) + 0x1p-30);
    }
  }

  const auto matrix = pack(backend, table, shape.table_rows, shape.width, shape.quantization);
  Workbench bench(backend);
  const Rows out = bench.rows(before, traits.partial_type, shape.tokens, shape.width, shape.gap);
  backend.embed({matrix.get(), shape.first_token, bench.put(tokens), bench.put(previous), out,
                 shape.scale, shape.accumulate});
  return want.finish("embed", out, bench);
}

CheckResult check_add_norm(Backend& backend, const AddNormCase& shape) {
  const BackendTraits& traits = backend.traits();
  const size_t size = static_cast<size_t>(shape.rows) * shape.width;
  const DType update_type = shape.narrow_update ? traits.activation_type : traits.partial_type;
  const Values update = rounded(noise(1, size, DType::float32), update_type);
  Values residual = shape.first ? Values() : noise(2, size, DType::float32, 3);
  for (double& x : residual) x = rounded(x + shape.mean, DType::float32);
  const Values bias = noise(3, shape.width, DType::float32);
  const Values weight = noise(4, shape.width, DType::float32);
  const Values update_weight = noise(5, shape.width, DType::float32);
  const Values norm_bias = noise(6, shape.width, DType::float32);

  Expected sum;
  Expected normed;
  const double slack = 16 * kFloatError * (4 + shape.mean);
  for (size_t start = 0; start < size; start += shape.width) {
    Values row = shape.bias ? bias : Values(shape.width);
    for (int c = 0; c < shape.width && !shape.no_update; ++c) row[c] += update[start + c];
    if (shape.update_weight) normalise(row, false);
    for (int c = 0; c < shape.width; ++c) {
      if (shape.update_weight) row[c] *= update_weight[c];
      row[c] *= shape.update_scale;
      if (!shape.first) row[c] += residual[start + c];
      row[c] *= shape.residual_scale;
      sum.add(row[c], slack);
    }
    const double factor = shape.no_norm ? 1 : normalise(row, shape.centred);
    for (int c = 0; c < shape.width; ++c) {
      normed.add(row[c] * (shape.no_norm ? 1 : weight[c]) + (shape.norm_bias ? norm_bias[c] : 0),
                 slack * factor);
    }
  }
  if (shape.replace_residual) sum = normed;

  Workbench bench(backend);
  const auto rows = [&](const Values& values, DType type) {
    return bench.rows(values, type, shape.rows, shape.width, shape.gap);
  };
  AddNormArgs args{.update = rows(update, update_type),
                   .bias = shape.bias ? bench.floats(bias) : nullptr,
                   .residual = rows(residual, DType::float32),
                   .first = shape.first,
                   .weight = shape.no_norm ? nullptr : bench.floats(weight),
                   .epsilon = kEpsilon,
                   .out = rows({}, traits.activation_type),
                   .centred = shape.centred,
                   .norm_bias = shape.norm_bias ? bench.floats(norm_bias) : nullptr,
                   .update_weight = shape.update_weight ? bench.floats(update_weight) : nullptr,
                   .replace_residual = shape.replace_residual,
                   .update_scale = shape.update_scale,
                   .residual_scale = shape.residual_scale};
  if (shape.no_update) args.update = {};
  backend.add_norm(args);
  CheckResult result{.name = "add_norm"};
  sum.compare("residual", args.residual, bench, result);
  normed.compare("out", args.out, bench, result);
  bench.check_guards(result);
  return result;
}

CheckResult check_matmul(Backend& backend, const MatmulCase& shape) {
  const BackendTraits& traits = backend.traits();
  const int64_t inputs = shape.inputs;
  // The CPU rounds what it multiplies quantised weights by to int8.
  const Quantization in_grid =
      shape.quantization == Quantization::none ? Quantization::none : Quantization::int8;
  const Values in = on_grid(
      part_of_matrix(1, shape.first_row, shape.rows, shape.first_input, shape.inputs,
                     traits.rounds_matmul_inputs ? traits.weight_type : traits.activation_type),
      in_grid);
  const Values weight = on_grid(part_of_matrix(2, shape.first_output, shape.outputs,
                                               shape.first_input, shape.inputs, traits.weight_type),
                                shape.quantization);
  // A library may take its bias in the weight type.
  const Values bias =
      part_of_matrix(3, 0, 1, shape.first_output, shape.outputs, traits.weight_type);
  const Values before = earlier_sums(shape.accumulate, shape.rows * shape.outputs);
  Expected want;
  for (int r = 0; r < shape.rows; ++r) {
    for (int c = 0; c < shape.outputs; ++c) {
      double sum = shape.bias ? bias[c] : 0;
      if (shape.accumulate) sum += before[r * shape.outputs + c];
      double size = std::abs(sum) + shape.softcap;
      for (int k = 0; k < inputs; ++k) {
        const double term = in[r * inputs + k] * weight[c * inputs + k];
        sum += term;
        size += std::abs(term);
      }
      if (shape.softcap > 0) sum = shape.softcap * std::tanh(sum / shape.softcap);
      want.add(sum, 16 * kFloatError * size + 0x1p-30 * shape.inputs);
    }
  }

  const auto matrix =
      pack(backend, weight, shape.outputs, shape.inputs, shape.quantization, shape.unit);
  Workbench bench(backend);
  const DType whole_type = shape.float32_out ? DType::float32 : traits.activation_type;
  const Rows out = bench.rows(before, shape.unit > 0 ? traits.partial_type : whole_type, shape.rows,
                              shape.outputs, shape.gap);
  backend.matmul({.in = bench.rows(in, traits.activation_type, shape.rows, shape.inputs, shape.gap),
                  .weight = matrix.get(),
                  .bias = shape.bias ? bench.floats(bias) : nullptr,
                  .unit = shape.unit,
                  .out = out,
                  .accumulate = shape.accumulate,
                  .softcap = shape.softcap});
  return want.finish("matmul", out, bench);
}

CheckResult check_activate(Backend& backend, const ActivateCase& shape) {
  const DType type = backend.traits().activation_type;
  const size_t size = static_cast<size_t>(shape.rows) * shape.width;
  const Values gate = noise(1, size, type, shape.range);
  const Values up = shape.gated ? noise(2, size, type) : Values(size, 1);
  Expected want;
  for (size_t i = 0; i < size; ++i) {
    want.add(activate(shape.activation, gate[i]) * up[i], 32 * kFloatError * std::abs(gate[i]));
  }

  Workbench bench(backend);
  const auto rows = [&](const Values& values) {
    return bench.rows(values, type, shape.rows, shape.width, shape.gap);
  };
  const Rows out = rows({});
  backend.activate({shape.activation, rows(gate), shape.gated ? rows(up) : Rows(), out});
  return want.finish("activate", out, bench);
}

CheckResult check_rotary_angles(Backend& backend, const RotaryAnglesCase& shape) {
  std::vector<float> frequencies(shape.pairs);
  for (int n = 0; n < shape.pairs; ++n) {
    frequencies[n] = static_cast<float>(std::pow(10000.0, -1.0 * n / shape.pairs));
  }
  std::vector<int32_t> positions(shape.tokens);
  Expected want;
  for (int t = 0; t < shape.tokens; ++t) {
    positions[t] = t == 0 ? 0 : pick(shape.max_position, 1, t);
    for (int n = 0; n < 2 * shape.pairs; ++n) {
      const double angle = static_cast<float>(positions[t]) * frequencies[n % shape.pairs];
      want.add(shape.scale * (n < shape.pairs ? std::cos(angle) : std::sin(angle)),
               16 * kFloatError);
    }
  }

  Workbench bench(backend);
  const Rows out = bench.rows({}, DType::float32, shape.tokens, 2 * shape.pairs, shape.gap);
  backend.rotary_angles({bench.put(positions), bench.put(frequencies), shape.scale, out});
  return want.finish("rotary_angles", out, bench);
}

CheckResult check_copy_rows(Backend& backend, const CopyRowsCase& shape) {
  const size_t from_pitch = shape.bytes + shape.gap;
  const size_t to_pitch = shape.bytes + 2 * shape.gap;
  const int from_count = shape.count + 3;
  const std::vector<uint8_t> from = noise_bytes(1, from_count * from_pitch);
  std::vector<uint8_t> want = noise_bytes(2, shape.count * to_pitch);
  Workbench bench(backend);
  uint8_t* to = bench.put(want);
  std::vector<int32_t> index(shape.count);
  for (int i = 0; i < shape.count; ++i) {
    index[i] = shape.indexed ? pick(from_count, 3, i) : i;
    std::copy_n(from.data() + index[i] * from_pitch, shape.bytes, want.data() + i * to_pitch);
  }
  backend.copy_rows({bench.put(from), from_pitch, shape.indexed ? bench.put(index) : nullptr, to,
                     to_pitch, shape.count, shape.bytes});
  return compare_bytes("copy_rows", to, want, bench);
}

CheckResult check_copy_blocks(Backend& backend, const CopyBlocksCase& shape) {
  const int blocks = 2 * shape.copies + 1;
  std::vector<uint8_t> want = noise_bytes(1, shape.block_bytes * blocks * shape.layers);
  Workbench bench(backend);
  uint8_t* pool = bench.put(want);
  std::vector<BlockCopy> copies;
  for (int i = 0; i < shape.copies; ++i) {
    copies.push_back({.from = 2 * pick(shape.copies + 1, 2, i), .to = 2 * i + 1});
    for (int layer = 0; layer < shape.layers; ++layer) {
      uint8_t* base = want.data() + shape.block_bytes * blocks * layer;
      std::copy_n(base + copies[i].from * shape.block_bytes, shape.block_bytes,
                  base + copies[i].to * shape.block_bytes);
    }
  }
  backend.copy_blocks(
      {pool, shape.layers, blocks, shape.block_bytes, bench.put(copies), shape.copies});
  return compare_bytes("copy_blocks", pool, want, bench);
}

}  // namespace lockstep
