// Each implementation of a GPU's quantised product, alone.

#include <lockstep/error.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "kernels/check/expert_checks.h"
#include "kernels/check/layer_checks.h"
#include "kernels/check/stored_checks.h"
#include "kernels/check/workbench.h"
#include "kernels/cuda/module.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

constexpr WeightForm kByGroup{Quantization::fp8, ScaleType::float32, 128};
constexpr WeightForm kByRow{Quantization::fp8, ScaleType::bfloat16, WeightForm::kWholeRow};

/// With FP8 activations allowed.
std::vector<StoredCase> fp8_cases() {
  std::vector<StoredCase> cases = {
      {kByRow, {0, 5}, {0, 64}, {0, 96}},
      {.form = kByRow, .rows = {0, 3}, .outputs = {0, 32}, .inputs = {0, 2112}, .bias = true},
      {kByRow, {0, 9}, {0, 32}, {192, 128}, 64},
      {.form = kByGroup, .rows = {0, 19}, .outputs = {0, 32}, .inputs = {0, 384}, .bias = true},
      {.form = kByGroup,
       .rows = {0, 8},
       .outputs = {0, 160},
       .inputs = {128, 640},
       .unit = 128,
       .shared_rows = 128,
       .accumulate = true},
      // The share starts inside a block.
      {.form = kByGroup,
       .rows = {0, 8},
       .outputs = {96, 64},
       .inputs = {0, 128},
       .shared_rows = 128}};
  for (StoredCase& shape : cases) shape.fp8_activations = true;
  return cases;
}

class GpuProducts : public DeviceTest {
 protected:
  void use(const Ranking& ranking) {
    for (const auto& backend : backends)
      static_cast<GpuBackend&>(*backend).choices().set(Operation::quantized_product, ranking);
  }

  void expect_every_form() {
    for (const auto& [name, form] : kStoredForms) {
      SCOPED_TRACE(name);
      expect_passes(
          check_stored_matmul,
          {{.form = form, .rows = {0, 9}, .outputs = {0, 35}, .inputs = {0, 136}, .bias = true},
           {.form = form,
            .rows = {0, 2},
            .outputs = {0, 9},
            .inputs = {80, 160},
            .unit = 80,
            .accumulate = true}});
    }
    for (const Quantization type : {Quantization::int8, Quantization::int4}) {
      expect_passes(check_matmul, {{.rows = 3,
                                    .inputs = 96,
                                    .outputs = 40,
                                    .float32_out = true,
                                    .gap = 8,
                                    .softcap = 3,
                                    .quantization = type}});
    }
    expect_passes(check_stored_matmul, {fp8_cases()[0], fp8_cases()[3]});
  }

  bool lacks_fp8_scales() const {
    return GetParam() == "gpu" && load_cuda_kernels().devices()[0].compute_capability != 90;
  }

  /// Runs the rest of the test on another emulated chip.
  void emulate(const char* variable, const char* value) {
    setting_.emplace(variable, value);
    for (auto& backend : backends) backend = make_backend(backend->traits().weight_type);
  }

 private:
  std::optional<ScopedVariable> setting_;
};
INSTANTIATE_TEST_SUITE_P(, GpuProducts, testing::Values("emulated", "gpu"), device_name);

TEST_P(GpuProducts, Plain) {
  use({Implementation::plain});
  expect_every_form();
  expect_passes(check_stored_matmul, {{kStoredForms[4].form, {0, 2}, {0, 9}, {60, 50}, 20},
                                      {kStoredForms[4].form, {0, 2}, {0, 9}, {128, 0}, 128}});
}

TEST_P(GpuProducts, Unpacked) {
  use({Implementation::cublaslt});
  expect_every_form();
}

TEST_P(GpuProducts, OwnReadsFp8Rows) {
  use({Implementation::own});
  expect_passes(check_stored_matmul, fp8_cases());
  expect_passes(check_stored_embed, {fp8_cases()[0], fp8_cases()[5]});
}

// tests/cuda_emulator/test_product_traffic.py counts the bytes that these move.
TEST_P(GpuProducts, OneRow) {
  backends.resize(1);
  StoredCase shape{.rows = {0, 1}, .outputs = {0, 256}, .inputs = {0, 1024}};
  const auto run_expert = [&](const WeightForm& form) {
    expect_passes(check_experts, {{.tokens = 1, .size = 512, .widths = {256}, .forms = {form}}});
  };
  for (const NamedForm& named : kStoredForms) {
    shape.form = named.form;
    expect_passes(check_stored_matmul, {shape});
    run_expert(named.form);
  }
  for (const Quantization type : {Quantization::int8, Quantization::int4}) {
    expect_passes(check_matmul,
                  {{.rows = 1, .inputs = 1024, .outputs = 256, .quantization = type}});
    run_expert({type});
  }
  shape.form = kByGroup;
  shape.fp8_activations = true;
  expect_passes(check_stored_matmul, {shape});
}

TEST_P(GpuProducts, Fp8) {
  if (lacks_fp8_scales()) GTEST_SKIP() << "only sm_90 has all of FP8's scales";
  use({Implementation::cublaslt_fp8});
  expect_passes(check_stored_matmul, fp8_cases());
}

TEST_P(GpuProducts, Fp8IsOnlyForCheckpointsThatAskForIt) {
  use({Implementation::cublaslt_fp8});
  EXPECT_THROW(check_stored_matmul(*backends[0], {kByRow, {0, 8}, {0, 32}, {0, 128}}), Error);
}

// The weights are the identity, so the outputs are the activations as they were multiplied. By
// default, that is in FP8 only above 256 rows.
TEST_P(GpuProducts, ManyRowsRoundToTheNearestFp8) {
  if (lacks_fp8_scales()) GTEST_SKIP() << "only sm_90 has all of FP8's scales";
  constexpr int kSize = 128;
  constexpr uint8_t kOne = 0x38;
  Backend& backend = *backends[0];
  const DType type = backend.traits().activation_type;
  Values in = noise(1, 264 * kSize, type, 448);
  for (size_t i = 0; i < in.size(); ++i)
    in[i] = i % kSize == 0 ? -448 : rounded(std::ldexp(in[i], -static_cast<int>(i % 19)), type);
  std::fill_n(&in[kSize], kSize, 0);
  in[2 * kSize + 7] = kBlank;
  for (const WeightForm& form : {kByRow, kByGroup}) {
    MatrixSource source{.outputs = kSize, .inputs = kSize, .form = form, .fp8_activations = true};
    source.read_codes = [](int first, int count, const CodedRows& to) {
      std::fill_n(to.codes, count * kSize, 0);
      std::fill_n(to.scales, count, 1.0F);
      for (int row = 0; row < count; ++row) to.codes[row * kSize + first + row] = kOne;
    };
    const auto matrix = backend.pack(source);
    for (const int rows : {2, 264}) {
      Workbench bench(backend);
      const Rows out = bench.rows({}, type, rows, kSize);
      const Values part(in.begin(), in.begin() + rows * kSize);
      backend.matmul(
          {.in = bench.rows(part, type, rows, kSize), .weight = matrix.get(), .out = out});
      const Values got = bench.get(out);
      for (size_t i = 0; i < got.size(); ++i) {
        // A tie may go either way, since a GPU's quotient is not exact.
        const auto is_near = [&](double nudge) {
          return got[i] == (rows > 256 ? rounded(in[i] * nudge, DType::fp8_e4m3) : in[i]);
        };
        ASSERT_TRUE(i / kSize == 2 ? std::isnan(got[i]) : is_near(0.9999) || is_near(1.0001))
            << rows << " rows, element " << i << ": " << in[i] << " became " << got[i];
      }
    }
  }
}

class EmulatedProducts : public GpuProducts {};
INSTANTIATE_TEST_SUITE_P(, EmulatedProducts, testing::Values("emulated"), device_name);

TEST_P(EmulatedProducts, OnAdaTheScalesOfRowsComeAfterwards) {
  emulate("LOCKSTEP_EMULATOR_ARCH", "89");
  use({Implementation::cublaslt_fp8});
  const std::vector<StoredCase> cases = fp8_cases();
  expect_passes(check_stored_matmul, {cases[0], cases[1], cases[2]});
  EXPECT_THROW(check_stored_matmul(*backends[0], cases[3]), Error);
}

TEST_P(EmulatedProducts, OnAmpereFp8IsUnpacked) {
  emulate("LOCKSTEP_EMULATOR_ARCH", "80");
  use({Implementation::cublaslt_fp8, Implementation::cublaslt});
  expect_passes(check_stored_matmul, {fp8_cases()[0], fp8_cases()[3]});
}

TEST_P(EmulatedProducts, WithNoAlgorithmOursServes) {
  emulate("LOCKSTEP_EMULATOR_NO_ALGORITHM", "1");
  use({Implementation::cublaslt_fp8, Implementation::cublaslt, Implementation::own});
  expect_passes(check_stored_matmul, {fp8_cases()[1], fp8_cases()[3]});
}

// This chip's scratch memory has 2 MiB.
TEST_P(EmulatedProducts, WhatOutgrowsTheScratchMemoryGoesInPieces) {
  backends.resize(1);
  emulate("LOCKSTEP_EMULATOR_MULTIPROCESSORS", "1");
  use({Implementation::cublaslt});
  expect_passes(check_stored_matmul, {{.form = kStoredForms[3].form,
                                       .rows = {0, 1},
                                       .outputs = {0, 1030},
                                       .inputs = {0, 1024},
                                       .bias = true}});
  use({Implementation::cublaslt_fp8});
  expect_passes(check_stored_matmul, {{.form = kByRow,
                                       .rows = {0, 1030},
                                       .outputs = {0, 32},
                                       .inputs = {0, 2048},
                                       .fp8_activations = true}});
}

TEST_P(EmulatedProducts, TheScratchMemoryCountsOnceTheWeightsAreLoaded) {
  Backend& backend = *backends[0];
  const StoredCase shape{kStoredForms[3].form, {0, 257}, {0, 64}, {0, 128}};
  const size_t before = backend.spare_bytes(1);
  backend.pack(StoredMatrix{shape.form, 1, shape.outputs, shape.inputs}.source(0));
  const size_t loaded = backend.spare_bytes(1);
  EXPECT_GE(before - loaded, size_t{2} * 64 * 128);
  EXPECT_EQ(check_stored_matmul(backend, shape).failure, "");
  EXPECT_EQ(backend.spare_bytes(1), loaded);
}

}  // namespace
}  // namespace lockstep
