// The plain implementations on a GPU, which the check at start-up trusts, against float64.

#include "kernels/check/attention_check.h"
#include "kernels/check/self_check.h"
#include "kernels/cuda/module.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

class PlainImplementations : public DeviceTest {
 protected:
  void choose_plain(Operation operation) {
    for (const auto& backend : backends)
      static_cast<GpuBackend&>(*backend).choices().set(operation, {Implementation::plain});
  }
};

TEST_P(PlainImplementations, Attention) {
  choose_plain(Operation::prefill_attention);
  choose_plain(Operation::decode_attention);
  const std::vector<SequenceShape> mixed = {{1, 37}, {0, 3}, {6, 21}};
  expect_passes(
      check_attention,
      {{.sequences = mixed, .query_heads = 3, .first_head = 1, .head_dim = 10, .sinks = 3},
       {.sequences = mixed, .cache_type = DType::fp8_e4m3},
       {.sequences = mixed, .layout = CacheOrder::slot_major, .cache_type = DType::fp8_e5m2},
       {.sequences = {{2, 9}}, .query_heads = 2, .head_dim = 576},
       {.sequences = {{5, 20, 3}}, .layout = CacheOrder::slot_major, .window_right = -1},
       {.sequences = {{3, 70}}, .sparsity = {3, 1, 16, 1}},
       {.sequences = mixed,
        .layout = CacheOrder::head_major,
        .padded = true,
        .softcap = 3,
        .slopes = Slopes::per_sequence,
        .bias_radius = 8,
        .window_left = 12,
        .mask_type = DType::uint8,
        .log_sum_exp = true}});
}

TEST_P(PlainImplementations, Experts) {
  choose_plain(Operation::experts);
  SelfCheck run{*backends.front()};
  check_expert_kernels(run);
  for (const CheckResult& result : run.results) EXPECT_EQ(result.failure, "") << result.name;
}

INSTANTIATE_TEST_SUITE_P(, PlainImplementations, testing::Values("emulated", "gpu"), device_name);

}  // namespace
}  // namespace lockstep
