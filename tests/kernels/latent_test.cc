#include "kernels/check/latent_checks.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

class Latents : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Latents, all_devices(), device_name);

TEST_P(Latents, NormsAndTurnsHeads) {
  expect_passes(check_prepare_heads, {{.tokens = 0},
                                      {.width = 1537, .normed = 1537},
                                      {.heads = 3, .width = 64, .pairs = 32, .adjacent = true},
                                      {.heads = 2, .width = 37, .pairs = 5},
                                      {.width = 128, .normed = 128, .centred = true, .pairs = 32}});
}

TEST_P(Latents, WritesTheCache) {
  PrepareHeadsCase shape{.tokens = 7,
                         .width = 576,
                         .normed = 512,
                         .pairs = 32,
                         .first_turned = 512,
                         .adjacent = true,
                         .cached = true};
  expect_passes(check_prepare_heads, {shape});
  for (const DType type : {DType::fp8_e4m3, DType::fp8_e5m2}) {
    shape.cache_type = type;
    expect_passes(check_prepare_heads, {shape});
  }
}

TEST_P(Latents, MultipliesEachHead) {
  expect_passes(check_multiply_heads, {{.tokens = 1, .heads = 2, .inputs = 512, .outputs = 128},
                                       {.tokens = 70, .heads = 2, .inputs = 128, .outputs = 72},
                                       {.tokens = 9, .heads = 3, .inputs = 67, .outputs = 5},
                                       {.tokens = 0, .heads = 1, .inputs = 8, .outputs = 8}});
}

TEST_P(Latents, ChoosesTheBestKeysAndTheFirstOfEquals) {
  expect_passes(check_choose_keys,
                {{.sequences = {{1, 2500}}, .heads = 64, .head_dim = 128, .limit = 2048},
                 {.sequences = {{1, 1300}, {0, 0}, {1, 5}, {3, 22}}, .heads = 1},
                 {.sequences = {{2, 70}}, .heads = 17, .head_dim = 21, .limit = 1}});
}

TEST_P(Latents, ChoosesInTurns) {
  expect_passes(check_choose_keys, {{.sequences = {{1, 90}, {4, 80}}, .tokens_a_turn = 2}});
}

TEST_P(Latents, ChoosesFromAnFp8Cache) {
  expect_passes(check_choose_keys, {{.sequences = {{2, 200}}, .cache_type = DType::fp8_e4m3}});
}

TEST_P(Latents, NanSpoilsOnlyItsOwnChoice) {
  expect_passes(check_choose_keys, {{.sequences = {{1, 90}, {1, 70}}, .spoilt_row = 0}});
}

}  // namespace
}  // namespace lockstep
