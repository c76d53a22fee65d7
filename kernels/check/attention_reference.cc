#include "kernels/check/attention_reference.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace lockstep {
namespace {

double round_to(DType type, double value) {
  return type == DType::float64 ? value : rounded(value, type);
}

double score_of(const ReferenceRow& row, const Values& query, int key, DType type) {
  const size_t dim = query.size();
  double dot = 0;
  for (size_t d = 0; d < dim; ++d) {
    dot += query[d] * row.keys[key * dim + d];
    // A plain implementation keeps its running sum in float32, whatever the inputs are.
    if (type != DType::float64) dot = static_cast<float>(dot);
  }
  double score = round_to(type, row.scale * round_to(type, dot));
  if (row.softcap > 0) score = round_to(type, row.softcap * std::tanh(score / row.softcap));
  score -= row.slope * std::abs(row.position - key);
  if (!row.relative_bias.empty()) {
    const int radius = static_cast<int>(row.relative_bias.size() / 2);
    score += row.relative_bias[radius + std::clamp(key - row.position, -radius, radius)];
  }
  return round_to(type, score);
}

}  // namespace

bool ReferenceRow::keeps(int key) const {
  if (key < first_key || key >= end_key) return false;
  if (window_left >= 0 && key < int64_t{position} - window_left) return false;
  if (window_right >= 0 && key > int64_t{position} + window_right) return false;
  if (!mask.empty() && !(mask[key] > 0)) return false;
  if (sparsity.vert_stride <= 1) return true;
  const int step = sparsity.head_sliding_step;
  const int offset = (step >= 0 ? head * step : kv_head * -step) + 1;
  const int block = key / sparsity.block_size;
  return block > position / sparsity.block_size - sparsity.local_blocks ||
         (block + offset) % sparsity.vert_stride == 0;
}

double SoftmaxState::log_sum_exp() const { return max_score + std::log(exp_sum); }

SoftmaxState attend_reference(const ReferenceRow& row, DType type) {
  const size_t dim = row.query.size();
  const Values query = rounded({row.query.begin(), row.query.end()}, type);
  SoftmaxState state{.output = Values(dim)};
  std::vector<std::pair<int, double>> scores;
  for (int key = 0; key * dim < row.keys.size(); ++key) {
    if (!row.keeps(key)) continue;
    scores.emplace_back(key, score_of(row, query, key, type));
    state.max_score = std::max(state.max_score, scores.back().second);
  }
  if (std::isfinite(row.sink)) {
    state.max_score = std::max(state.max_score, row.sink);
    state.exp_sum = std::exp(row.sink - state.max_score);
  }
  for (const auto& [key, score] : scores) state.exp_sum += std::exp(score - state.max_score);
  for (const auto& [key, score] : scores) {
    const double share = round_to(type, std::exp(score - state.max_score) / state.exp_sum);
    for (size_t d = 0; d < dim; ++d) state.output[d] += share * row.values[key * dim + d];
  }
  state.output = rounded(std::move(state.output), type);
  return state;
}

SoftmaxState AttentionBound::add(const ReferenceRow& row) {
  SoftmaxState exact = attend_reference(row);
  const SoftmaxState plain = attend_reference(row, type_);
  for (size_t d = 0; d < exact.output.size(); ++d) {
    plain_error_ = std::max(plain_error_, std::abs(plain.output[d] - exact.output[d]));
  }
  return exact;
}

double AttentionBound::for_score(double score) { return 1e-4 * (1 + std::abs(score)); }

}  // namespace lockstep
