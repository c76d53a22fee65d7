#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/check/sample_check.h"
#include "kernels/check/workbench.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class Sampling : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (backends.size() > 1) backends.resize(1);  // Logits are float32 whatever the weights are.
  }

  /// Also checks them against the reference.
  Values results(const SampleCase& shape) {
    CheckResult result = check_sample(*backends[0], shape);
    EXPECT_EQ(result.failure, "");
    return std::move(result.values);
  }
};
INSTANTIATE_TEST_SUITE_P(, Sampling, all_devices(), device_name);

TEST_P(Sampling, WithRandomSettings) {
  SampleCase strided = random_sample_case(40, 333, 2);
  strided.gap = 3;
  expect_passes(check_sample,
                {random_sample_case(60, 2000, 1), strided, random_sample_case(4, 50257, 3),
                 random_sample_case(10, 3, 4), random_sample_case(5, 1, 5), SampleCase()});
}

// On a GPU, a row this long has longer runs.
TEST_P(Sampling, OfAVeryLargeVocabulary) {
  const Values logits = noise(7, 262'208, DType::float32, 9);
  expect_passes(check_sample,
                {{.rows = {{logits, {.noise = 9999, .temperature = 1, .top_count = 3}},
                           {logits, {.noise = 6, .temperature = 0.7F, .top_k = 50}}}}});
}

// Both back ends pass over the tokens that cannot win, and the check works out the noise of all.
TEST_P(Sampling, TheDrawMissesNoTokenThatWins) {
  SampleCase shape;
  for (const double spread : {0.5, 6.0, 40.0}) {
    const Values logits = noise(8, 3000, DType::float32, spread);
    for (uint64_t draw = 0; draw < (on_cpu() ? 100U : 4U); ++draw) {
      shape.rows.push_back({logits, {.noise = draw, .temperature = draw % 2 == 0 ? 1 : 0.6F}});
    }
  }
  expect_passes(check_sample, {shape});
}

TEST_P(Sampling, AmongEqualLogits) {
  const Values logits = {1, 3, 2, 3, 0, 2, 2, -kInfinity, -0.0, 3};
  SampleCase shape{.rows = {{logits, {.top_count = 10}}}};
  for (const uint64_t draw : {0U, 1U, 2U, 3U, 4U, 5U}) {
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .top_count = 5}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .top_k = 1}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .top_k = 4}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .top_k = 99}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .top_p = 0.01F}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1, .min_p = 1}});
    shape.rows.push_back({logits, {.noise = draw, .temperature = 1e-6F}});
  }
  expect_passes(check_sample, {shape});
}

// Both back ends skip what the best of each part of a row rules out. These rows try that hard.
// A token too many or too few would seldom change the draw, but shows in the processed scores.
TEST_P(Sampling, FiltersAreExactWhateverTheLogitsLookLike) {
  constexpr int kVocabulary = 9001;
  const Values jitter = noise(5, kVocabulary, DType::float32, 1);
  const auto logits_of = [&](auto logit) {
    Values logits(kVocabulary);
    for (int token = 0; token < kVocabulary; ++token) logits[token] = logit(token, jitter[token]);
    return rounded(logits, DType::float32);
  };
  const Values shapes[] = {
      logits_of([](int, double x) { return x / 8; }),
      logits_of([](int token, double x) { return token % 1500 == 77 ? 16 + x : 4 * x; }),
      logits_of([](int token, double x) { return token % 128 < 16 ? x + 2 : x; }),
      logits_of([](int token, double x) { return token % 128 < 16 ? x - 2 : x; }),
      logits_of([](int token, double x) { return token % 128 < 16 ? -kInfinity : x; }),
      logits_of([](int token, double) { return token * -1e-3; }),
      logits_of([](int, double x) { return std::round(3 * x); })};
  const SampleRow filters[] = {{.temperature = 1, .top_p = 0.9F},
                               {.temperature = 0.6F, .top_p = 0.2F},
                               {.temperature = 1e9F, .top_p = 0.0123F},
                               {.temperature = 1, .top_k = 9, .top_count = 20},
                               {.temperature = 1, .top_k = 1100, .top_p = 0.95F},
                               {.temperature = 1, .min_p = 0.4F, .top_k = 700}};
  const std::vector draws = on_cpu() ? std::vector{0U, 37U, 81U} : std::vector{37U};
  SampleCase shape;
  for (const Values& logits : shapes) {
    for (SampleRow row : filters) {
      for (const uint64_t draw : draws) {
        row.noise = draw;
        row.top_count = std::max(row.top_count, 0);
        row.processed = 1;
        shape.rows.push_back({logits, row});
      }
    }
  }
  expect_passes(check_sample, {shape});
}

// The CPU guesses a long row's cut from evenly spaced tokens, which these rows make misleading.
TEST_P(Sampling, TopPIsExactWhateverASampleOfTheRowSuggests) {
  if (!on_cpu()) GTEST_SKIP() << "only the CPU takes a sample";
  constexpr int kVocabulary = 128 * 160 + 5;
  const Values jitter = noise(6, kVocabulary, DType::float32, 2);
  SampleCase shape;
  for (const double bias : {0.0, 0.3, 3.0, -0.3, -3.0, -kInfinity}) {
    Values logits = jitter;
    for (int token = 0; token < kVocabulary; ++token) logits[token] += token % 160 < 21 ? bias : 0;
    for (const float top_p : {0.05F, 0.5F, 0.9F, 0.9999F}) {
      for (const uint64_t draw : {37U, 81U}) {
        shape.rows.push_back(
            {rounded(logits, DType::float32),
             {.noise = draw, .temperature = 1, .top_p = top_p, .top_count = 0, .processed = 1}});
      }
    }
  }
  expect_passes(check_sample, {shape});
}

TEST_P(Sampling, FailsOnlyTheRowThatIsBroken) {
  constexpr float kForbid = -std::numeric_limits<float>::infinity();
  SampleCase shape;
  for (const float temperature : {0.0F, 1.0F}) {
    const SampleRow settings{.noise = 5, .temperature = temperature, .top_count = 1};
    shape.rows.push_back({{1, kBlank}, settings});
    shape.rows.push_back({{1, 2}, settings});
    shape.rows.push_back({{kInfinity, 2}, settings});
    shape.rows.push_back({{-kInfinity, -kInfinity}, settings});
    shape.rows.push_back({{1, 2}, settings, {{0, 0, 0, kForbid}, {1, 0, 0, kForbid}}});
    shape.rows.push_back({{1, 2}, settings, {{1, 0, 0, kForbid}}});
  }
  shape.rows.push_back({{1, kBlank}, {.forced_token = 0, .top_count = 0}});
  expect_passes(check_sample, {shape});
}

TEST_P(Sampling, FindsABrokenLogitAnywhereInARow) {
  constexpr int kVocabulary = 1101;
  Values sound(kVocabulary, 0);
  sound[500] = 30;
  std::vector<bool> only_best(kVocabulary);
  only_best[500] = true;
  SampleCase shape;
  Values expected;
  for (const int token : {0, 13, 511, 1087, 1100}) {
    for (const double odd : {kBlank, -kBlank, kInfinity, -kInfinity}) {
      Values logits = sound;
      logits[token] = odd;
      shape.rows.push_back({logits, {.noise = 5, .temperature = 1}});
      shape.rows.push_back({logits, {}, {}, only_best});
      shape.rows.push_back({sound, {}});
      const double chosen = odd == -kInfinity ? 500 : kNoToken;
      expected.insert(expected.end(), {chosen, chosen, 500});
    }
  }
  EXPECT_EQ(results(shape), expected);
}

TEST_P(Sampling, AMaskAllowsOnlyItsTokens) {
  constexpr int kVocabulary = 77;
  SampleCase shape;
  Values expected;
  for (int token = 0; token < kVocabulary; ++token) {
    std::vector<bool> allowed(kVocabulary);
    allowed[token] = true;
    const SampleRow settings{.noise = 9, .temperature = token % 3 * 0.7F, .top_p = 0.5F};
    // A bias cannot bring back what the mask left out.
    const TokenAdjustment bias{.token = (token + 1) % kVocabulary, .bias = 100};
    shape.rows.push_back({noise(token, kVocabulary, DType::float32, 8), settings, {bias}, allowed});
    expected.push_back(token);
  }
  EXPECT_EQ(results(shape), expected);
}

TEST_P(Sampling, AMaskLeavesLogProbabilitiesAndForcedTokensAlone) {
  const Values logits = {std::log(0.5), std::log(0.125), std::log(0.375)};
  const std::vector<bool> middle = {false, true, false};
  const std::vector<bool> nothing(3);
  const Values got = results({.rows = {{logits, {.top_count = 3}, {}, middle},
                                       {logits, {.forced_token = 2, .top_count = 0}, {}, nothing},
                                       {logits, {.top_count = 2}, {}, nothing},
                                       {logits, {.temperature = 1}, {}, nothing},
                                       {{1, -kInfinity, 1}, {}, {}, middle}}});
  const Values expected = {1, std::log(0.125), 2, std::log(0.375), kNoToken, kNoToken, kNoToken};
  ASSERT_EQ(got.size(), expected.size());
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], expected[i], 1e-5) << i;
}

TEST_P(Sampling, ProcessedScoresAreOfWhatTheSettingsLeave) {
  const Values logits = {std::log(0.1), std::log(0.6), std::log(0.3)};
  const auto processed = [](SampleRow row) {
    row.top_count = 3;
    row.processed = 1;
    return row;
  };
  const TokenAdjustment all_but_forbidden{.token = 0, .bias = -200};
  const Values got =
      results({.rows = {{logits, processed({}), {}, {true, false, true}},
                        {logits, processed({.temperature = 0.1F, .top_k = 1})},
                        {logits, processed({.temperature = 0.01F, .top_k = 2})},
                        {logits, processed({.temperature = 0.01F}), {all_but_forbidden}},
                        {logits, processed({.temperature = 1, .forced_token = 0})},
                        {logits, processed({.forced_token = 1})},
                        {logits, processed({.forced_token = 2}), {}, {true, false, false}}}});
  const Values expected = {2, std::log(0.75), 1, 0, 1, 0, 1, 0, 0, 0, 1, 0, 2, 0};
  ASSERT_EQ(got.size(), expected.size());
  for (size_t i = 0; i < got.size(); ++i) EXPECT_NEAR(got[i], expected[i], 1e-5) << i;
}

}  // namespace
}  // namespace lockstep
