#include "kernels/check/sample_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "kernels/check/workbench.h"
#include "kernels/sample_rules.h"

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// How far a sum of logit and noise in float32 may be from the exact one.
constexpr double kSumError = 2e-5;

Values adjusted_logits(const SampleCaseRow& row, const std::vector<int32_t>& previous_tokens) {
  const SampleRow& settings = row.settings;
  std::vector<TokenAdjustment> by_token(row.logits.size());
  for (const TokenAdjustment& entry : row.adjustments) by_token[entry.token] = entry;
  if (settings.pending >= 0 && previous_tokens[settings.pending] != kNoToken) {
    ++by_token[previous_tokens[settings.pending]].generated;
  }
  Values logits = row.logits;
  for (size_t token = 0; token < logits.size(); ++token) {
    const TokenAdjustment& entry = by_token[token];
    double& logit = logits[token];
    if (!row.allowed.empty() && !row.allowed[token]) logit = -kInfinity;
    logit += entry.bias;
    if (entry.generated > 0 || entry.in_prompt != 0) {
      logit = logit > 0 ? logit / settings.repetition_penalty : logit * settings.repetition_penalty;
    }
    logit -= static_cast<double>(settings.frequency_penalty) * entry.generated;
    if (entry.generated > 0) logit -= settings.presence_penalty;
  }
  return logits;
}

/// The logits less the best and over the temperature, with minus infinity for those that are out.
Values filtered(Values logits, const SampleRow& settings) {
  if (settings.temperature == 0) return logits;
  const double best = std::ranges::max(logits);
  for (double& logit : logits) logit = (logit - best) / settings.temperature;
  Values sorted = logits;
  std::ranges::sort(sorted, std::greater());
  double least = std::log(double{settings.min_p});
  if (settings.top_k > 0 && settings.top_k < std::ssize(sorted)) {
    least = std::max(least, sorted[settings.top_k - 1]);
  }
  std::erase_if(sorted, [least](double logit) { return logit < least; });
  double wanted = 0;
  for (const double logit : sorted) wanted += settings.top_p * std::exp(logit);
  double sum = 0;
  for (size_t i = 0; settings.top_p < 1 && i < sorted.size(); ++i) {
    least = sorted[i];
    sum += std::exp(least);
    if (sum >= wanted) break;
  }
  std::ranges::replace_if(logits, [least](double logit) { return logit < least; }, -kInfinity);
  return logits;
}

bool may_choose(int token, const SampleCaseRow& row, const std::vector<int32_t>& previous_tokens) {
  if (std::ranges::any_of(row.logits, [](double logit) { return !(logit < kInfinity); }) ||
      std::ranges::max(row.logits) == -kInfinity) {
    return token == kNoToken;
  }
  if (row.settings.forced_token >= 0) return token == row.settings.forced_token;
  const Values logits = adjusted_logits(row, previous_tokens);
  const auto best = std::ranges::max_element(logits);
  if (*best == -kInfinity) return token == kNoToken;
  if (row.settings.temperature == 0) return token == best - logits.begin();

  Values sums = filtered(logits, row.settings);
  for (int each = 0; each < std::ssize(sums); ++each) {
    sums[each] += NoiseGroup(row.settings.noise, each).noise<double>(each);
  }
  return token >= 0 && token < std::ssize(sums) && sums[token] > std::ranges::max(sums) - kSumError;
}

/// The order and the ranks go by `logits`, and the log-probabilities by `kept`.
void expect_scores(const Values& logits, const Values& kept, const ScoredToken& chosen,
                   std::span<const ScoredToken> top, CheckResult& result) {
  const double best = std::ranges::max(kept);
  double sum = 0;
  for (const double logit : kept) sum += std::exp(logit - best);
  const auto expect_scored = [&](const ScoredToken& got, int token) {
    const double logprob = kept[token] - best - std::log(sum);
    const auto larger = std::ranges::count_if(logits, [&](double x) { return x > logits[token]; });
    result.expect_near("a scored token", {1.0 * got.token}, {1.0 * token}, 0);
    result.expect_near("a rank", {1.0 * got.rank}, {1.0 + static_cast<double>(larger)}, 0);
    if (logprob == -kInfinity) {
      result.expect(got.logprob == logprob, "a token that is out has a log-probability");
    } else {
      result.expect_near("a log-probability", {got.logprob}, {logprob}, 1e-5 * (1 - logprob));
    }
  };
  expect_scored(chosen, chosen.token);
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int token) { return std::pair(-logits[token], token); });
  for (size_t i = 0; i < top.size(); ++i) expect_scored(top[i], order[i]);
}

void expect_scores(const SampleCaseRow& row, const std::vector<int32_t>& previous_tokens,
                   const ScoredToken& chosen, std::span<const ScoredToken> top,
                   CheckResult& result) {
  SampleCaseRow exact = row;
  Values logits = exact.logits = rounded(row.logits, DType::float32);
  if (row.settings.processed == 0) return expect_scores(logits, logits, chosen, top, result);
  if (row.settings.forced_token >= 0) {
    std::ranges::fill(logits, -kInfinity);
    logits[row.settings.forced_token] = 0;
  } else {
    logits = adjusted_logits(exact, previous_tokens);
  }
  expect_scores(logits, filtered(logits, row.settings), chosen, top, result);
}

SampleCaseRow random_row(int vocabulary, int64_t seed) {
  int64_t draws = 0;
  const auto unit = [&] { return (noise({seed, draws++, 0}) + 1) / 2; };
  const auto below = [&](int end) { return static_cast<int>(unit() * end); };
  const auto maybe = [&](float value, float otherwise) { return unit() < 0.4 ? value : otherwise; };
  SampleCaseRow row{.logits = noise(seed, vocabulary, DType::float32, 8)};
  row.settings = {.noise = static_cast<uint64_t>(unit() * 0x1p53),
                  .temperature = unit() < 0.25 ? 0 : static_cast<float>(0.3 + 1.5 * unit()),
                  .min_p = maybe(0.03F, 0),
                  .top_k = unit() < 0.4 ? 1 + below(60) : 0,
                  .top_p = maybe(0.77F, 1),
                  .repetition_penalty = maybe(1.3F, 1),
                  .frequency_penalty = maybe(0.4F, 0),
                  .presence_penalty = maybe(-0.7F, 0),
                  .pending = below(4) - 1,
                  .forced_token = unit() < 0.15 ? below(vocabulary) : -1,
                  .top_count = std::min(below(8) - 1, vocabulary),
                  .processed = below(2)};
  // Mostly likely tokens, or the adjustments would seldom change the choice.
  for (int token = 0; token < vocabulary; ++token) {
    if (unit() > (row.logits[token] > 7 ? 0.5 : 0.02)) continue;
    const float bias = unit() < 0.1 ? -std::numeric_limits<float>::infinity() : maybe(0.6F, 0);
    row.adjustments.push_back({token, below(3), below(2), bias});
  }
  if (unit() < 0.4) {
    const double share = std::pow(unit(), 4);
    for (int token = 0; token < vocabulary; ++token) row.allowed.push_back(unit() < share);
  }
  return row;
}

/// Returns where it starts. The bits past the last token are set, and must allow nothing.
int32_t append_mask(const std::vector<bool>& allowed, std::vector<uint32_t>& masks) {
  const size_t first = masks.size();
  masks.resize(first + (allowed.size() + 31) / 32, ~0U);
  for (size_t token = 0; token < allowed.size(); ++token) {
    if (!allowed[token]) masks[first + token / 32] &= ~(1U << token % 32);
  }
  return static_cast<int32_t>(first);
}

}  // namespace

SampleCase random_sample_case(int rows, int vocabulary, int seed) {
  SampleCase shape{.previous_tokens = {0, vocabulary - 1, kNoToken}};
  for (int r = 0; r < rows; ++r) {
    SampleCaseRow& row = shape.rows.emplace_back(random_row(vocabulary, int64_t{seed} << 20 | r));
    if (row.settings.pending != 1) continue;
    // The pending token matters most when it would otherwise win.
    row.settings.pending = static_cast<int32_t>(shape.previous_tokens.size());
    shape.previous_tokens.push_back(
        static_cast<int32_t>(std::ranges::max_element(row.logits) - row.logits.begin()));
  }
  return shape;
}

CheckResult check_sample(Backend& backend, const SampleCase& shape) {
  const auto count = static_cast<int>(shape.rows.size());
  const int vocabulary = count == 0 ? 1 : static_cast<int>(shape.rows[0].logits.size());
  Values logits;
  std::vector<SampleRow> rows;
  std::vector<TokenAdjustment> adjustments;
  std::vector<uint32_t> masks;
  int top_total = 0;
  for (const SampleCaseRow& row : shape.rows) {
    logits.insert(logits.end(), row.logits.begin(), row.logits.end());
    SampleRow& settings = rows.emplace_back(row.settings);
    settings.first_adjustment = static_cast<int32_t>(adjustments.size());
    settings.adjustment_count = static_cast<int32_t>(row.adjustments.size());
    settings.first_top = top_total;
    settings.first_mask = row.allowed.empty() ? -1 : append_mask(row.allowed, masks);
    adjustments.insert(adjustments.end(), row.adjustments.begin(), row.adjustments.end());
    top_total += std::max(settings.top_count, 0);
  }

  Workbench bench(backend);
  const Rows input = bench.rows(logits, DType::float32, count, vocabulary, shape.gap);
  const SampleArgs args{.logits = static_cast<float*>(input.data),
                        .stride = input.stride,
                        .count = count,
                        .vocabulary = vocabulary,
                        .rows = bench.put(rows),
                        .adjustments = bench.put(adjustments),
                        .masks = bench.put(masks),
                        .previous_tokens = bench.put(shape.previous_tokens),
                        .tokens = bench.put(std::vector<int32_t>(count, -2)),
                        .chosen = bench.put(std::vector<ScoredToken>(count, {.token = -2})),
                        .top = bench.put(std::vector<ScoredToken>(top_total))};
  backend.sample(args);

  CheckResult result{.name = "sample"};
  const auto tokens = bench.get(args.tokens, count);
  const auto chosen = bench.get(args.chosen, count);
  const auto top = bench.get(args.top, top_total);
  for (int r = 0; r < count && result.passed(); ++r) {
    result.values.push_back(tokens[r]);
    result.expect(may_choose(tokens[r], shape.rows[r], shape.previous_tokens),
                  fmt::format("it chose token {}", tokens[r]));
    result.expect(chosen[r].token == tokens[r], "`tokens` and `chosen` disagree");
    if (result.passed() && tokens[r] != kNoToken && rows[r].top_count >= 0) {
      result.values.push_back(chosen[r].logprob);
      expect_scores(shape.rows[r], shape.previous_tokens, chosen[r],
                    std::span(top).subspan(rows[r].first_top, rows[r].top_count), result);
    }
    if (!result.passed()) result.failure = fmt::format("in row {}, {}", r, result.failure);
  }
  bench.check_guards(result);
  return result;
}

}  // namespace lockstep
