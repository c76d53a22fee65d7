#include <algorithm>
#include <cmath>

#include "core/dtype.h"
#include "kernels/check/stored_checks.h"
#include "kernels/check/workbench.h"
#include "kernels/quantized/format.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

std::vector<WeightForm> all_forms() {
  std::vector<WeightForm> forms = {{Quantization::int4, ScaleType::float32, 24, true},
                                   {Quantization::fp8, ScaleType::float32, 16},
                                   {Quantization::fp4, ScaleType::float32, 16}};
  for (const NamedForm& named : kStoredForms) forms.push_back(named.form);
  return forms;
}

class StoredForms : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, StoredForms, all_devices(), device_name);

TEST_P(StoredForms, EveryWeightHasItsValue) {
  for (const WeightForm& form : all_forms()) {
    expect_passes(check_stored_embed, {{form, {}, {3, 35}, {0, 272}},
                                       {form, {}, {0, 5}, {80, 200}, 80},
                                       {form, {}, {0, 5}, {60, 50}, 20}});
  }
}

TEST_P(StoredForms, Matmul) {
  for (const WeightForm& form : all_forms()) {
    expect_passes(check_stored_matmul, {{form, {0, 1}, {0, 70}, {0, 320}},
                                        {form, {0, 3}, {0, 9}, {0, 77}},
                                        {form, {0, 1}, {0, 9}, {32, 608}, 32},
                                        {form, {0, 4}, {0, 33}, {192, 224}, 64},
                                        {form, {0, 21}, {0, 9}, {0, 304}},
                                        {form, {0, 2}, {0, 9}, {80, 240}, 80},
                                        {form, {0, 18}, {0, 9}, {72, 96}, 24},
                                        {form, {0, 2}, {0, 9}, {128, 0}, 128}});
  }
}

TEST_P(StoredForms, AnFp8NanSpoilsItsOwnOutput) {
  MatrixSource source = StoredMatrix{kStoredForms[0].form, 1, {0, 3}, {0, 64}}.source(0);
  source.read_codes = [read = source.read_codes](int first, int count, const CodedRows& to) {
    read(first, count, to);
    to.codes[64 + 5] = 0xff;
  };
  Backend& backend = *backends.back();
  const auto matrix = backend.pack(source);
  Workbench bench(backend);
  const DType type = backend.traits().activation_type;
  const Rows out = bench.rows(Values(3), type, 1, 3);
  backend.matmul(
      {.in = bench.rows(Values(64, 1), type, 1, 64), .weight = matrix.get(), .out = out});
  const Values got = bench.get(out);
  EXPECT_TRUE(std::isfinite(got[0]) && std::isnan(got[1]) && std::isfinite(got[2]));
}

class StoredBits : public DeviceTest {
 protected:
  StoredBits() { deterministic = true; }
};
INSTANTIATE_TEST_SUITE_P(, StoredBits, all_devices(), device_name);

/// Inputs that rounding to 8 bits does change.
Values product(Backend& backend, const MatrixSource& source, Range rows) {
  Values in;
  for (int row = rows.first; row < rows.end(); ++row) {
    for (int i = 0; i < source.inputs; ++i) in.push_back(noise({row, source.first_input + i}));
  }
  const auto matrix = backend.pack(source);
  Workbench bench(backend);
  const Rows out =
      bench.rows({}, source.unit > 0 ? DType::float64 : DType::float32, rows.count, source.outputs);
  const DType type = backend.traits().activation_type;
  backend.matmul({.in = bench.rows(in, type, rows.count, source.inputs),
                  .weight = matrix.get(),
                  .unit = source.unit,
                  .out = out});
  return bench.get(out);
}

TEST_P(StoredBits, AcrossBatches) {
  const auto backend = make_backend(DType::bfloat16);
  for (const WeightForm& form : all_forms()) {
    for (const int unit : {0, 64}) {
      const MatrixSource source = StoredMatrix{form, 1, {0, 37}, {0, 224}}.source(unit);
      // A GPU has one kernel for up to 32 rows, and another for more.
      const Values all = product(*backend, source, {0, 35});
      for (const int rows : on_cpu() ? std::vector{1, 2, 4, 7, 12, 20} : std::vector{1, 20}) {
        const Values part = product(*backend, source, {35 - rows, rows});
        EXPECT_TRUE(std::equal(part.rbegin(), part.rend(), all.rbegin())) << rows << ", " << unit;
      }
    }
  }
}

TEST_P(StoredBits, AcrossShardsThatStartInsideGroups) {
  const auto backend = make_backend(DType::bfloat16);
  for (const WeightForm& form : all_forms()) {
    for (const int unit : {64, 80, 20}) {
      const auto share = [&](Range units) {
        return product(*backend, StoredMatrix{form, 1, {0, 5}, units.times(unit)}.source(unit),
                       {0, 2});
      };
      Values sums = share({0, 1});
      for (const Range units : {Range{1, 2}, Range{3, 3}})
        std::ranges::transform(sums, share(units), sums.begin(), std::plus());
      EXPECT_TRUE(sums == share({0, 6})) << unit;
    }
  }
}

TEST_P(StoredBits, InFloat32TheyAreThoseOfTheUnpackedWeights) {
  if (!on_cpu()) GTEST_SKIP() << "only the CPU has float32 weights";
  const auto backend = make_backend(DType::float32);
  for (const WeightForm& form : all_forms()) {
    // Its two scales round once more than their exact product does.
    if (form.scales == ScaleType::e4m3) continue;
    const StoredMatrix stored{form, 1, {0, 37}, {0, 160}};
    const Values weights = stored.values();
    const auto read = [&](int first, int count, void* to) {
      convert(&weights[first * 160], DType::float64, to, DType::float32, count * 160);
    };
    for (const int rows : {1, 13}) {
      EXPECT_TRUE(product(*backend, stored.source(0), {0, rows}) ==
                  product(*backend, {37, 160, read}, {0, rows}));
    }
  }
}

TEST(StoredLayout, IsWithinATwentiethOfWhatACheckpointTakes) {
  // A code, and a group's share of its scale and its packed zero.
  const double bits[] = {8, 8, 8 + 24.0 / 64, 4 + 16.0 / 32, 4 + 20.0 / 128, 4.25, 4.5};
  for (size_t i = 0; i < kStoredForms.size(); ++i) {
    const quantized::Layout layout({1024, 896, {}, kStoredForms[i].form, 64, 448});
    EXPECT_LT(8.0 * layout.bytes() / 1024 / 896, 1.05 * bits[i]) << kStoredForms[i].name;
  }
}

}  // namespace
}  // namespace lockstep
