// Quantised weights are read back through `embed`. Those values are checked against the originals,
// and `matmul` against a float64 product with those values.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"
#include "kernels/check/workbench.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

constexpr int kGroup = 32;
constexpr double kFloatError = 0x1p-24;
constexpr Quantization kTypes[] = {Quantization::int8, Quantization::int4};

/// A part of one endless product, which starts at the three `first_` indices.
struct Product {
  int rows = 0;
  int inputs = 0;
  int outputs = 0;
  int unit = 0;
  bool bias = false;
  bool accumulate = false;
  float softcap = 0;  ///< With it, the output is float32.
  int gap = 0;
  int first_row = 0;
  int first_input = 0;
  int first_output = 0;
};

/// Roughly bell-shaped, with an outlier now and then.
Values sample(int seed, int first_row, int rows, int first_column, int columns, double outlier) {
  Values values;
  for (int r = first_row; r < first_row + rows; ++r) {
    for (int c = first_column; c < first_column + columns; ++c) {
      const double even = noise({seed, r, c});
      values.push_back(even * (0.3 + even * even) * ((r + c) % 97 == 5 ? outlier : 1));
    }
  }
  return values;
}

/// Calls `visit(first, end)` for each group of a row.
template <typename Visitor>
void for_each_group(int inputs, int unit, Visitor visit) {
  for (int first = 0, end = 0; first < inputs; first = end) {
    end = std::min({first + kGroup, inputs, unit > 0 ? (first / unit + 1) * unit : inputs});
    visit(first, end);
  }
}

double largest_in(const double* values, int first, int end) {
  return std::abs(*std::max_element(values + first, values + end,
                                    [](double a, double b) { return std::abs(a) < std::abs(b); }));
}

class Packed {
 public:
  Packed(Backend& backend, Quantization type, const Product& shape, const Values& weights)
      : backend_(backend), shape_(shape) {
    const auto read = [&](int64_t first_row, int64_t count, void* to) {
      convert(weights.data() + first_row * shape.inputs, DType::float64, to,
              backend.traits().weight_type, count * shape.inputs);
    };
    matrix_ = backend.pack({shape.outputs, shape.inputs, read, {type}, shape.unit});
  }

  Packed(Backend& backend, Quantization type, const Product& shape)
      : Packed(backend, type, shape,
               sample(1, shape.first_output, shape.outputs, shape.first_input, shape.inputs, 4)) {}

  const Matrix* get() const { return matrix_.get(); }

  Values weights() const {
    std::vector<int32_t> tokens(shape_.outputs);
    std::iota(tokens.begin(), tokens.end(), 0);
    Workbench bench(backend_);
    const Rows out = bench.rows({}, backend_.traits().partial_type, shape_.outputs, shape_.inputs);
    backend_.embed({.table = get(), .tokens = bench.put(tokens), .out = out});
    return bench.get(out);
  }

  Values inputs() const {
    return rounded(sample(2, shape_.first_row, shape_.rows, shape_.first_input, shape_.inputs, 50),
                   backend_.traits().activation_type);
  }
  Values bias() const { return noise(3, shape_.outputs, DType::float32); }
  Values earlier() const { return noise(4, shape_.rows * shape_.outputs, out_type()); }

  DType out_type() const {
    if (shape_.unit > 0) return backend_.traits().partial_type;
    return shape_.softcap > 0 ? DType::float32 : backend_.traits().activation_type;
  }

  Values multiply(const Values& in) const {
    Workbench bench(backend_);
    const Rows out = bench.rows(shape_.accumulate ? earlier() : Values(), out_type(), shape_.rows,
                                shape_.outputs, shape_.gap);
    const DType in_type = backend_.traits().activation_type;
    backend_.matmul({.in = bench.rows(in, in_type, shape_.rows, shape_.inputs, shape_.gap),
                     .weight = get(),
                     .bias = shape_.bias ? bench.floats(bias()) : nullptr,
                     .unit = shape_.unit,
                     .out = out,
                     .accumulate = shape_.accumulate,
                     .softcap = shape_.softcap});
    Values got = bench.get(out);
    CheckResult result;
    bench.check_guards(result);
    EXPECT_EQ(result.failure, "");
    return got;
  }

 private:
  Backend& backend_;
  Product shape_;
  std::unique_ptr<Matrix> matrix_;
};

/// The activations as the CPU multiplies them: each on a grid of its group's largest over 127. A
/// value all but halfway between two points may go either way, and `doubt` is then one step.
struct Gridded {
  Gridded(const Values& in, const Product& shape, bool on_cpu) : values(in), doubt(in.size()) {
    for (int at = 0; on_cpu && at < std::ssize(in); at += shape.inputs) {
      for_each_group(shape.inputs, shape.unit, [&](int first, int end) {
        const double step = largest_in(&in[at], first, end) / 127;
        for (int i = at + first; i < at + end; ++i) {
          values[i] = std::round(in[i] / step) * step;
          doubt[i] = std::abs(values[i] - in[i]) > 0.4999 * step ? step : 0;
        }
      });
    }
  }

  Values values;
  Values doubt;
};

std::string check_product(const Packed& packed, const Product& shape, bool on_cpu) {
  const Values weights = packed.weights();
  const Values bias = shape.bias ? packed.bias() : Values(shape.outputs);
  const Gridded in(packed.inputs(), shape, on_cpu);
  Values want = shape.accumulate ? packed.earlier() : Values(shape.rows * shape.outputs);
  Values bounds;
  for (int i = 0; i < std::ssize(want); ++i) {
    const double* weight = weights.data() + i % shape.outputs * shape.inputs;
    const double* value = in.values.data() + i / shape.outputs * shape.inputs;
    const double* doubt = in.doubt.data() + i / shape.outputs * shape.inputs;
    double sum = want[i] + bias[i % shape.outputs];
    double size = 1 + std::abs(sum);
    double slack = 0;
    for (int k = 0; k < shape.inputs; ++k) {
      sum += weight[k] * value[k];
      size += std::abs(weight[k] * value[k]);
      slack += std::abs(weight[k]) * doubt[k];
    }
    want[i] = shape.softcap > 0 ? shape.softcap * std::tanh(sum / shape.softcap) : sum;
    // Each term passes through at most this many roundings to float32.
    const int roundings = shape.inputs + 8;
    bounds.push_back(slack + roundings * kFloatError * size +
                     rounding_error(want[i], packed.out_type()));
  }
  CheckResult result;
  result.expect_near("out", packed.multiply(packed.inputs()), want, bounds);
  return result.failure;
}

class Quantized : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Quantized, all_devices(), device_name);

TEST_P(Quantized, Int8IsWithinHalfAStep) {
  const Product shape{.inputs = 203, .outputs = 37, .unit = 80};
  for (const auto& backend : backends) {
    const Values want = rounded(sample(1, 0, 37, 0, 203, 4), backend->traits().weight_type);
    Values bounds;
    for (size_t at = 0; at < want.size(); at += shape.inputs) {
      for_each_group(shape.inputs, shape.unit, [&](int first, int end) {
        const double largest = largest_in(&want[at], first, end);
        // The scale is rounded up to bfloat16.
        const double bound = largest / 254 * (1 + 0x1p-6);
        bounds.resize(at + end, bound + rounding_error(largest, backend->traits().partial_type));
      });
    }
    CheckResult result;
    result.expect_near("weights", Packed(*backend, Quantization::int8, shape, want).weights(), want,
                       bounds);
    EXPECT_EQ(result.failure, "");
  }
}

TEST_P(Quantized, Int4BeatsRoundingToNearest) {
  const Product shape{.inputs = 203, .outputs = 37, .unit = 80};
  for (const auto& backend : backends) {
    const Values want = rounded(sample(1, 0, 37, 0, 203, 4), backend->traits().weight_type);
    const Values got = Packed(*backend, Quantization::int4, shape, want).weights();
    double ours = 0;
    double plain = 0;
    for (int at = 0; at < std::ssize(want); at += shape.inputs) {
      for_each_group(shape.inputs, shape.unit, [&](int first, int end) {
        const auto [low, high] = std::minmax_element(&want[at] + first, &want[at] + end);
        const double step = (*high - *low) / 15;
        for (int i = at + first; i < at + end; ++i) {
          ours += std::pow(got[i] - want[i], 2);
          plain += std::pow(std::remainder(want[i] - *low, step), 2);
          EXPECT_NEAR(got[i], want[i], 1.5 * step) << i;
        }
      });
    }
    EXPECT_LT(ours, plain);
  }
}

TEST_P(Quantized, GroupsOfZerosConstantsAndNan) {
  Values weights;
  for (const double value : {0.0, 0.75, -300.0, 0x1p-10, 1.0, 1.0, 1.0}) {
    weights.insert(weights.end(), kGroup, value);
  }
  weights[4 * kGroup + 3] = kBlank;
  weights[5 * kGroup + 9] = -HUGE_VAL;
  Values want = weights;
  std::fill_n(&want[4 * kGroup], 2 * kGroup, kBlank);
  for (const auto& backend : backends) {
    for (const Quantization type : kTypes) {
      const Packed packed(*backend, type, {.rows = 1, .inputs = kGroup, .outputs = 7}, weights);
      const Values got = packed.weights();
      const Values sums = packed.multiply(Values(kGroup, 1));
      for (size_t i = 0; i < want.size(); ++i) {
        EXPECT_EQ(std::isnan(got[i]), std::isnan(want[i])) << i;
        EXPECT_EQ(std::isnan(sums[i / kGroup]), std::isnan(want[i])) << i;
        EXPECT_FALSE(std::abs(got[i] - want[i]) > std::abs(want[i]) / 30) << i;
      }
    }
  }
}

TEST_P(Quantized, Embed) {
  constexpr int kWidth = 45;
  constexpr int kFirstToken = 10;
  const std::vector<int32_t> tokens = {10, 9, 49, 50, -1, -2, 43};
  const std::vector<int32_t> previous = {12, kNoToken};
  const std::vector<int> rows = {0, -1, 39, -1, 2, -1, 33};
  Backend& backend = *backends.back();
  const DType out_type = backend.traits().partial_type;
  for (const Quantization type : kTypes) {
    const Packed packed(backend, type, {.inputs = kWidth, .outputs = 40});
    const Values table = packed.weights();
    for (const bool accumulate : {false, true}) {
      const Values earlier = noise(1, rows.size() * kWidth, out_type);
      Values want = accumulate ? earlier : Values(earlier.size());
      Values bounds;
      for (size_t i = 0; i < want.size(); ++i) {
        const double weight =
            rows[i / kWidth] < 0 ? 0 : table[rows[i / kWidth] * kWidth + i % kWidth];
        want[i] += 4 * weight;
        bounds.push_back(rounding_error(4 * weight, out_type) + rounding_error(want[i], out_type));
      }
      Workbench bench(backend);
      const Rows out = bench.rows(earlier, out_type, std::ssize(rows), kWidth, 3);
      backend.embed(
          {packed.get(), kFirstToken, bench.put(tokens), bench.put(previous), out, 4, accumulate});
      CheckResult result;
      result.expect_near("out", bench.get(out), want, bounds);
      bench.check_guards(result);
      EXPECT_EQ(result.failure, "");
    }
  }
}

TEST_P(Quantized, Matmul) {
  const std::vector<Product> cases = {
      {.rows = 1, .inputs = 1, .outputs = 1},
      {.rows = 1, .inputs = 1152, .outputs = 33, .bias = true},
      {.rows = 2, .inputs = 64, .outputs = 300, .softcap = 3, .gap = 8},
      {.rows = 3, .inputs = 77, .outputs = 35, .bias = true, .softcap = 3, .gap = 3},
      {.rows = 13, .inputs = 240, .outputs = 40, .unit = 80},
      {.rows = 15, .inputs = 139, .outputs = 31, .unit = 59, .accumulate = true, .gap = 1},
      {.rows = 4, .inputs = 1100, .outputs = 9, .unit = 128, .accumulate = true},
      {.rows = 70, .inputs = 40, .outputs = 130, .bias = true},
      {.rows = 17, .inputs = 600, .outputs = 8, .unit = 16},
      {.rows = 0, .inputs = 32, .outputs = 5},
      {.rows = 3, .inputs = 32, .outputs = 0},
      {.rows = 3, .inputs = 0, .outputs = 5, .bias = true, .softcap = 3},
      {.rows = 3, .inputs = 0, .outputs = 5, .unit = 128},
      {.rows = 3, .inputs = 0, .outputs = 5, .unit = 128, .accumulate = true}};
  // On the CPU, the weight type matters only while loading.
  for (size_t i = on_cpu() ? backends.size() - 1 : 0; i < backends.size(); ++i) {
    for (const Quantization type : kTypes) {
      for (const Product& shape : cases) {
        EXPECT_EQ(check_product(Packed(*backends[i], type, shape), shape, on_cpu()), "")
            << "case " << &shape - cases.data() << ", "
            << name_of(backends[i]->traits().weight_type)
            << (type == Quantization::int8 ? ", int8" : ", int4");
      }
    }
  }
}

TEST_P(Quantized, ARowThatIsNotFiniteSpoilsOnlyItself) {
  const Product shape{.rows = 4, .inputs = 72, .outputs = 5, .unit = 40};
  for (const Quantization type : kTypes) {
    const Packed packed(*backends.back(), type, shape);
    Values in = packed.inputs();
    const Values clean = packed.multiply(in);
    in[39] = kBlank;
    in[2 * 72] = HUGE_VAL;
    std::fill_n(&in[3 * 72], 72, 0);
    const Values got = packed.multiply(in);
    for (int i = 0; i < 5; ++i) {
      EXPECT_TRUE(std::isnan(got[i]));
      EXPECT_EQ(got[5 + i], clean[5 + i]);
      EXPECT_FALSE(std::isfinite(got[10 + i]));
      EXPECT_EQ(got[15 + i], 0);
    }
  }
}

class QuantizedBits : public DeviceTest {
 protected:
  static Values product(Backend& backend, Quantization type, const Product& shape) {
    const Packed packed(backend, type, shape);
    return packed.multiply(packed.inputs());
  }
};
INSTANTIATE_TEST_SUITE_P(, QuantizedBits, instruction_sets(), device_name);

TEST_P(QuantizedBits, AcrossThreadsAndVnni) {
  // The last has more activations than a core's cache holds.
  for (const Product& shape : {Product{.rows = 1, .inputs = 500, .outputs = 400, .unit = 128},
                               Product{.rows = 21, .inputs = 300, .outputs = 100},
                               Product{.rows = 200, .inputs = 200, .outputs = 40, .unit = 1}}) {
    for (const Quantization type : kTypes) {
      const Values alone = product(*make_backend(DType::bfloat16, 1), type, shape);
      EXPECT_TRUE(product(*make_backend(DType::bfloat16, 3), type, shape) == alone);
      const auto plain = make_cpu_backend(
          {.weight_type = DType::bfloat16, .instruction_set = GetParam(), .vnni = false});
      EXPECT_TRUE(product(*plain, type, shape) == alone);
    }
  }
}

TEST_P(QuantizedBits, AcrossBatchesAndOutputShards) {
  for (const Quantization type : kTypes) {
    const Values all = product(*backends.back(), type, {.rows = 20, .inputs = 150, .outputs = 60});
    for (int n = 1; n <= 9; ++n) {
      const Values part =
          product(*backends.back(), type,
                  {.rows = n, .inputs = 150, .outputs = 40, .first_row = n, .first_output = 2 * n});
      for (int i = 0; i < n * 40; ++i) ASSERT_EQ(part[i], all[(n + i / 40) * 60 + 2 * n + i % 40]);
    }
  }
}

// One or two rows read several panels at once, and a hundred take more than one sweep.
TEST_P(QuantizedBits, AcrossKernelsOfFewAndManyRows) {
  for (const Quantization type : kTypes) {
    for (const int unit : {0, 80}) {
      Product shape{.rows = 101, .inputs = 170, .outputs = 9 * 32 + 5, .unit = unit};
      const Values all = product(*backends.back(), type, shape);
      for (const int rows : {1, 2, 3, 17}) {
        shape.rows = rows;
        shape.first_row = 101 - rows;
        const Values part = product(*backends.back(), type, shape);
        EXPECT_TRUE(std::equal(part.rbegin(), part.rend(), all.rbegin())) << rows << ", " << unit;
      }
    }
  }
}

// Sums of byte products saturate at 16 bits, so every code is extreme here, in every mix of signs.
TEST_P(QuantizedBits, TheLargestCodesDoNotOverflow) {
  const auto extremes = [](int rows, double size) {
    Values values;
    for (int i = 0; i < rows * kGroup; ++i) {
      values.push_back((i / kGroup >> i % 4 & 1) == 0 ? size : -size);
    }
    return values;
  };
  for (const Quantization type : kTypes) {
    for (const int rows : {1, 4, 33}) {
      const Packed packed(*backends.back(), type, {.rows = rows, .inputs = kGroup, .outputs = 144},
                          extremes(144, 127));
      const Values weights = packed.weights();
      const Values in = extremes(rows, 127);
      const Values got = packed.multiply(in);
      for (int i = 0; i < rows * 144; ++i) {
        const double* weight = &weights[i % 144 * kGroup];
        ASSERT_NEAR(got[i], std::inner_product(weight, weight + kGroup, &in[i / 144 * kGroup], 0.0),
                    0.25);
      }
    }
  }
}

TEST_P(QuantizedBits, AcrossInputShards) {
  for (const Quantization type : kTypes) {
    for (const int unit : {128, 80, 59}) {
      const Product whole{.rows = 3, .inputs = 4 * unit + 21, .outputs = 10, .unit = unit};
      for (const int ranks : {2, 3, 7}) {
        const auto start = [&](int rank) {
          return std::min(5 * rank / ranks * unit, whole.inputs);
        };
        Values sum(30);
        for (int rank = ranks - 1; rank >= 0; --rank) {
          Product share = whole;
          share.first_input = start(rank);
          share.inputs = start(rank + 1) - start(rank);
          std::ranges::transform(sum, product(*backends.back(), type, share), sum.begin(),
                                 std::plus());
        }
        EXPECT_TRUE(sum == product(*backends.back(), type, whole)) << ranks << ", " << unit;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
