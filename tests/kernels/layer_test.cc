#include <limits>

#include "kernels/check/layer_checks.h"
#include "kernels/check/self_check.h"
#include "kernels/check/workbench.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Layers : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Layers, all_devices(), device_name);

TEST_P(Layers, Embed) {
  expect_passes(check_embed, {{.tokens = 40, .table_rows = 100, .width = 64},
                              {.tokens = 25, .table_rows = 37, .width = 59, .first_token = 20},
                              {.tokens = 13, .table_rows = 1, .width = 1, .gap = 3},
                              {.tokens = 13, .table_rows = 0, .width = 24, .first_token = 9},
                              {.tokens = 0, .table_rows = 5, .width = 24}});
}

TEST_P(Layers, AddNorm) {
  expect_passes(check_add_norm, {{.rows = 9, .width = 576},
                                 {.rows = 3, .width = 4100, .bias = true},
                                 {.rows = 35, .width = 59, .first = true, .gap = 3},
                                 {.rows = 2, .width = 1, .bias = true, .first = true},
                                 {.rows = 0, .width = 64}});
}

TEST_P(Layers, EmbedScaledOrAdded) {
  expect_passes(check_embed,
                {{.tokens = 20, .table_rows = 30, .width = 64, .scale = 33.9F},
                 {.tokens = 20, .table_rows = 9, .width = 59, .first_token = 5, .accumulate = true},
                 {.tokens = 5, .table_rows = 0, .width = 16, .accumulate = true}});
}

TEST_P(Layers, AddNormInEveryArrangement) {
  std::vector<AddNormCase> cases = {
      {.rows = 3, .width = 768, .centred = true, .mean = 300},
      {.rows = 3, .width = 59, .no_update = true},
      {.rows = 3, .width = 64, .no_update = true, .centred = true, .norm_bias = true}};
  for (int bits = 0; bits < 64; ++bits) {
    const auto on = [bits](int bit) { return (bits >> bit & 1) != 0; };
    cases.push_back({.rows = 2,
                     .width = bits % 3 == 0 ? 59 : 256,
                     .bias = on(0),
                     .first = on(1),
                     .update_weight = on(2),
                     .centred = on(3),
                     .norm_bias = on(4),
                     .replace_residual = on(5)});
  }
  for (const int width : {59, 576}) {
    cases.push_back({.rows = 3, .width = width, .update_weight = true, .no_norm = true});
    cases.push_back({.rows = 3,
                     .width = width,
                     .bias = true,
                     .narrow_update = true,
                     .update_scale = 0.25F,
                     .residual_scale = 1.5F});
  }
  expect_passes(check_add_norm, cases);
}

TEST_P(Layers, Matmul) {
  expect_passes(check_matmul,
                {{.rows = 1, .inputs = 576, .outputs = 192},
                 {.rows = 67, .inputs = 128, .outputs = 130, .bias = true},
                 {.rows = 5, .inputs = 59, .outputs = 37, .bias = true, .gap = 3},
                 {.rows = 14, .inputs = 2100, .outputs = 50, .float32_out = true},
                 {.rows = 3, .inputs = 64, .outputs = 101, .bias = true, .float32_out = true},
                 {.rows = 300, .inputs = 24, .outputs = 70},
                 {.rows = 1, .inputs = 1, .outputs = 1}});
}

TEST_P(Layers, MatmulOfEveryRowCount) {
  std::vector<MatmulCase> cases;
  for (int rows = 1; rows <= 17; ++rows) cases.push_back({rows, 40, 8 * rows + 1});
  expect_passes(check_matmul, cases);
}

TEST_P(Layers, ShardedMatmul) {
  expect_passes(check_matmul, {{.rows = 1, .inputs = 512, .outputs = 96, .unit = 128},
                               {.rows = 29, .inputs = 300, .outputs = 77, .unit = 128, .gap = 5},
                               {.rows = 4, .inputs = 177, .outputs = 64, .unit = 59},
                               {.rows = 15, .inputs = 2100, .outputs = 20, .unit = 80},
                               {.rows = 16, .inputs = 16392, .outputs = 40, .unit = 80}});
}

TEST_P(Layers, MatmulOfAnEmptyShare) {
  expect_passes(check_matmul, {{.rows = 5, .inputs = 0, .outputs = 40, .unit = 128, .gap = 1},
                               {.rows = 5, .inputs = 40, .outputs = 0, .bias = true},
                               {.rows = 0, .inputs = 40, .outputs = 40}});
}

TEST_P(Layers, MatmulAddedOrCapped) {
  expect_passes(
      check_matmul,
      {{.rows = 1, .inputs = 256, .outputs = 96, .unit = 128, .accumulate = true},
       {.rows = 19, .inputs = 2100, .outputs = 37, .unit = 59, .gap = 3, .accumulate = true},
       {.rows = 3, .inputs = 0, .outputs = 40, .unit = 128, .accumulate = true},
       {.rows = 1, .inputs = 64, .outputs = 128, .float32_out = true, .softcap = 3},
       {.rows = 15,
        .inputs = 2100,
        .outputs = 59,
        .bias = true,
        .float32_out = true,
        .softcap = 30}});
}

TEST_P(Layers, Activate) {
  using enum Activation;
  for (const Activation kind : {silu, gelu, gelu_tanh, relu, relu_squared, sigmoid}) {
    SCOPED_TRACE(static_cast<int>(kind));
    expect_passes(check_activate, {{kind, 5, 512},
                                   {kind, 3, 59, 59},
                                   {kind, 2, 100, 0, kind == relu_squared ? 20.0 : 1000.0},
                                   {kind, 3, 72, 0, 6, false},
                                   {kind, 3, 59, 0, 6, false},
                                   {kind, 4, 0},
                                   {kind, 0, 16}});
  }
}

TEST_P(Layers, RotaryAngles) {
  expect_passes(check_rotary_angles,
                {{.tokens = 20, .pairs = 32},
                 {.tokens = 30, .pairs = 29, .max_position = 1 << 20, .scale = 1.25F, .gap = 3},
                 {.tokens = 4, .pairs = 0},
                 {.tokens = 0, .pairs = 8}});
}

TEST_P(Layers, RotateAndCache) {
  expect_passes(
      check_rotate_and_cache,
      {{.tokens = 24, .kv_heads = 1, .head_dim = 32, .pairs = 16},
       {.tokens = 5, .group = 3, .head_dim = 59, .pairs = 13, .block_size = 48, .gap = 3},
       {.tokens = 2, .group = 1, .kv_heads = 1, .head_dim = 256, .pairs = 128},
       {.tokens = 3, .pairs = 0},
       {.tokens = 3, .pairs = 0, .queries = false},
       {.tokens = 3, .head_norms = true},
       {.tokens = 3, .head_dim = 59, .pairs = 13, .head_norms = true, .across_heads = true},
       {.tokens = 5, .head_norms = true, .across_heads = true},
       {.tokens = 5, .head_norms = true, .value_norm = true},
       {.tokens = 6, .query_growth = 0.3F},
       {.tokens = 3, .head_dim = 59, .pairs = 13, .head_norms = true},
       {.tokens = 3, .cache_type = DType::fp8_e4m3},
       {.tokens = 3, .cache_type = DType::fp8_e5m2},
       {.tokens = 3, .kv_heads = 0},
       {.tokens = 0}});
}

TEST_P(Layers, CopyRows) {
  expect_passes(check_copy_rows, {{.count = 9, .bytes = 1024, .indexed = true},
                                  {.count = 4, .bytes = 20000, .gap = 16},
                                  {.count = 7, .bytes = 59, .indexed = true, .gap = 3},
                                  {.count = 3, .bytes = 0, .gap = 4},
                                  {.count = 0, .bytes = 16}});
}

TEST_P(Layers, CopyBlocks) {
  expect_passes(check_copy_blocks, {{.layers = 3, .copies = 5, .block_bytes = 8192},
                                    {.layers = 1, .copies = 2, .block_bytes = 32 * 59},
                                    {.layers = 2, .copies = 0, .block_bytes = 256},
                                    {.layers = 2, .copies = 2, .block_bytes = 0}});
}

TEST_P(Layers, SelfChecksPass) {
  const std::vector<CheckResult> results = check_kernels(*backends.back());
  EXPECT_FALSE(results.empty());
  for (const CheckResult& result : results) EXPECT_EQ(result.failure, "") << result.name;
}

TEST_P(Layers, ChecksNoticeAStrayWrite) {
  Workbench bench(*backends[0]);
  const char stray = 0;
  bench.write(&stray, bench.blank(10) + 10, 1);
  CheckResult result;
  bench.check_guards(result);
  EXPECT_EQ(result.failure, "the guard after a tensor of 10 bytes was written");
}

TEST(Checks, NoticeAWrongValue) {
  const auto passes = [](double got, double want) {
    CheckResult result;
    result.expect_near("x", {got}, {want}, 0.5);
    return result.passed();
  };
  EXPECT_TRUE(passes(1.4, 1));
  EXPECT_FALSE(passes(1.6, 1));
  EXPECT_FALSE(passes(kBlank, 1));
  EXPECT_FALSE(passes(1, kBlank));
  EXPECT_FALSE(passes(kInfinity, -kInfinity));
}

}  // namespace
}  // namespace lockstep
