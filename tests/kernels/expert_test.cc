#include "kernels/check/expert_checks.h"
#include "kernels/check/stored_checks.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

class Experts : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, Experts, all_devices(), device_name);

TEST_P(Experts, Route) {
  expect_passes(
      check_route,
      {{.tokens = 9, .experts = 8, .active = 2, .renormalise = true, .spoilt = 3},
       {.tokens = 4, .experts = 60, .active = 4, .shared_gate = true, .padding = 2},
       {.tokens = 6, .experts = 160, .active = 6, .groups = 8, .kept_groups = 3, .scaled = true},
       {.tokens = 6,
        .experts = 256,
        .active = 8,
        .sigmoid = true,
        .groups = 8,
        .kept_groups = 4,
        .renormalise = true,
        .scaled = true,
        .spoilt = 0},
       {.tokens = 3, .experts = 5, .active = 5, .sigmoid = true},
       {.tokens = 2, .experts = kMostExperts, .active = kMostActiveExperts, .shared_gate = true},
       {.tokens = 1, .experts = 1, .active = 1},
       {.tokens = 0, .experts = 4, .active = 1}});
}

TEST_P(Experts, Run) {
  std::vector<int> many(70, 8);
  many[33] = 0;
  expect_passes(
      check_experts,
      {{.tokens = 70, .size = 72, .widths = {136, 0, 40}, .per_token = 2, .accumulate = true},
       {.tokens = 5, .size = 136, .widths = {64, 72}, .swiglu_limit = 1, .bias = true},
       {.tokens = 4, .size = 37, .widths = {131, 5}, .per_token = 2, .gated = false, .bias = true},
       {.tokens = 3, .size = 520, .widths = {40}, .bias = true},
       {.tokens = 1, .size = 24, .widths = {584, 16}, .per_token = 2},
       {.tokens = 3, .size = 16, .widths = many, .per_token = 9},
       {.tokens = 3, .size = 16, .widths = {0, 0}},
       {.tokens = 0, .size = 16, .widths = {8}}});
}

TEST_P(Experts, RunQuantized) {
  for (const Quantization type : {Quantization::int8, Quantization::int4}) {
    expect_passes(check_experts,
                  {{.tokens = 40, .size = 72, .widths = {136, 40}, .quantization = type},
                   {.tokens = 1, .size = 136, .widths = {70}, .bias = true, .quantization = type}});
  }
}

TEST_P(Experts, RunStored) {
  for (const auto& [name, form] : kStoredForms) {
    SCOPED_TRACE(name);
    // The second expert is of floats.
    expect_passes(check_experts,
                  {{.tokens = 19, .size = 64, .widths = {136, 8}, .per_token = 2, .forms = {form}},
                   {.tokens = 1, .size = 544, .widths = {16}, .bias = true, .forms = {form}}});
  }
}

// A GPU guesses the room for a layer from its first expert, which is too much here.
TEST_P(Experts, RunWithFloatsFirst) {
  const WeightForm form = kStoredForms.back().form;
  expect_passes(check_experts, {{.tokens = 3,
                                 .size = 64,
                                 .widths = {32, 32, 0, 64},
                                 .per_token = 4,
                                 .forms = {{}, form, form, form}}});
}

class ExpertBits : public DeviceTest {};
INSTANTIATE_TEST_SUITE_P(, ExpertBits, instruction_sets(), device_name);

// These sizes cut an expert's tokens, and its outputs, into several tasks.
TEST_P(ExpertBits, AcrossThreadsAndBatches) {
  for (const Quantization type : {Quantization::none, Quantization::int4}) {
    for (ExpertsCase shape : {ExpertsCase{.tokens = 270, .size = 32, .widths = {136, 8}},
                              ExpertsCase{.tokens = 3, .size = 1056, .widths = {8, 520}}}) {
      shape.per_token = 2;
      shape.bias = true;
      shape.quantization = type;
      const auto run = [&](int threads) {
        const CheckResult result = check_experts(*make_backend(DType::bfloat16, threads), shape);
        EXPECT_EQ(result.failure, "");
        return result.values;
      };
      Values alone = run(1);
      EXPECT_EQ(run(3), alone);
      shape.tokens = 1;
      alone.resize(shape.size);
      EXPECT_EQ(run(2), alone);
    }
  }
}

class GpuExpertBits : public DeviceTest {
 protected:
  GpuExpertBits() { deterministic = true; }
};
INSTANTIATE_TEST_SUITE_P(, GpuExpertBits, testing::Values("emulated", "gpu"), device_name);

// So many tokens take the kernels for many rows, and two tiles of each expert.
TEST_P(GpuExpertBits, AcrossBatchesInEveryForm) {
  ExpertsCase shape{.size = 32, .bias = true};
  shape.forms = {{}, {Quantization::int8}, {Quantization::int4}};
  for (const NamedForm& named : kStoredForms) shape.forms.push_back(named.form);
  shape.widths.assign(shape.forms.size(), 136);
  shape.per_token = static_cast<int>(shape.forms.size());
  const auto run = [&](int tokens) {
    shape.tokens = tokens;
    CheckResult result = check_experts(*backends.back(), shape);
    EXPECT_EQ(result.failure, "") << tokens << " tokens";
    result.values.resize(shape.size);
    return result.values;
  };
  EXPECT_EQ(run(1), run(51));
}

}  // namespace
}  // namespace lockstep
