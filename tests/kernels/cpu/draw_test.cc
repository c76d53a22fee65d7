// How often the draw gives each token. sample_test.cc shows that every device gives the same ones.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/cpu_backend.h"

namespace lockstep {
namespace {

using Shares = std::vector<double>;

/// With the noises 0, 1, 2 and so on, which are more alike than any that requests get.
std::vector<int32_t> draw(const Shares& shares, int count) {
  std::vector<float> logits;
  logits.reserve(shares.size());
  for (const double share : shares) logits.push_back(static_cast<float>(std::log(share)));
  std::vector<SampleRow> rows(count, {.temperature = 1});
  for (int i = 0; i < count; ++i) rows[i].noise = i;
  std::vector<int32_t> tokens(count);
  std::vector<ScoredToken> chosen(count);
  make_cpu_backend({})->sample({.logits = logits.data(),
                                .count = count,
                                .vocabulary = static_cast<int>(shares.size()),
                                .rows = rows.data(),
                                .tokens = tokens.data(),
                                .chosen = chosen.data()});
  return tokens;
}

Shares normalised(Shares weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= total;
  return weights;
}

/// Pearson's statistic must be within four standard deviations of its mean.
void expect_fit(const std::vector<int32_t>& outcomes, const Shares& shares) {
  std::vector<int> counts(shares.size());
  for (const int32_t outcome : outcomes) ++counts.at(outcome);
  double statistic = 0;
  for (size_t i = 0; i < shares.size(); ++i) {
    const double expected = shares[i] * static_cast<double>(outcomes.size());
    statistic += std::pow(counts[i] - expected, 2) / expected;
  }
  const auto freedom = static_cast<double>(shares.size() - 1);
  EXPECT_NEAR(statistic, freedom, 4 * std::sqrt(2 * freedom));
}

void expect_count(int count, int trials, double share) {
  EXPECT_NEAR(count, trials * share, 4 * std::sqrt(trials * share * (1 - share)));
}

TEST(Draw, GivesEachTokenItsShare) {
  // Its last group of noise is short, and its likely tokens are not spread evenly over the groups.
  Shares weights(600);
  for (int token = 0; token < 600; ++token) weights[token] = 1 + token % 7 + (token < 3 ? 400 : 0);
  weights[599] = 300;
  expect_fit(draw(normalised(weights), 200'000), normalised(weights));
  const Shares few = normalised({1, 2, 3, 4, 5, 6, 7, 8, 900});
  expect_fit(draw(few, 200'000), few);
}

// Each is rarer than the least step of a float32 in [0, 1).
TEST(Draw, GivesTheRareTokensOfALargeVocabularyTheirShare) {
  constexpr int kVocabulary = 262'208;
  constexpr int kLikely = 70'000;
  constexpr int kDraws = 30'000;
  constexpr double kRareShare = 0.01;
  Shares shares(kVocabulary, kRareShare / (kVocabulary - 1));
  shares[kLikely] = 1 - kRareShare;
  std::vector<int32_t> by_part;
  std::vector<int32_t> by_residue;
  for (const int32_t token : draw(shares, kDraws)) {
    if (token == kLikely) continue;
    by_part.push_back(token / (kVocabulary / 16));
    by_residue.push_back(token % 16);
  }
  expect_count(static_cast<int>(by_part.size()), kDraws, kRareShare);
  expect_fit(by_part, Shares(16, 1.0 / 16));
  expect_fit(by_residue, Shares(16, 1.0 / 16));
}

// With the same noise, both give token i with the chance 1 / sum_j max(p_j / p_i, q_j / q_i).
TEST(Draw, AModelThatSharesTheNoiseAgreesAsOftenAsTheorySays) {
  constexpr int kDraws = 50'000;
  Shares p(300);
  Shares q(320, 1e-30);  // As if its vocabulary were padded.
  for (int token = 0; token < 300; ++token) {
    p[token] = 1.0 / (1 + token * 37 % 300);
    q[token] = p[token] * (1 + token % 3);
  }
  double chance = 0;
  for (int i = 0; i < 300; ++i) {
    double sum = 0;
    for (int j = 0; j < 300; ++j) sum += std::max(p[j] / p[i], q[j] / q[i]);
    chance += 1 / sum;
  }
  const std::vector<int32_t> ours = draw(p, kDraws);
  const std::vector<int32_t> theirs = draw(q, kDraws);
  int agreed = 0;
  for (int i = 0; i < kDraws; ++i) agreed += ours[i] == theirs[i] ? 1 : 0;
  expect_count(agreed, kDraws, chance);
}

}  // namespace
}  // namespace lockstep
