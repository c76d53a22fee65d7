#include "kernels/check/latent_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <tuple>

#include "core/arithmetic.h"
#include "kernels/check/self_check.h"
#include "kernels/check/workbench.h"
#include "kernels/latent_kernels.h"

namespace lockstep {
namespace {

constexpr int kBlockSize = 16;

/// `rows` has one row for each token and head.
HeadRows by_head(Rows rows, int heads) {
  const auto head_stride = static_cast<int>(rows.stride);
  rows.count /= heads;
  rows.stride *= heads;
  return {rows, head_stride};
}

/// `slots` has one row for each slot.
CacheView as_cache(const Rows& slots) {
  const PagedTensor keys{slots.data, kBlockSize * slots.stride, slots.stride};
  return {keys, keys, slots.dtype, slots.count / kBlockSize, kBlockSize};
}

void expect_rounded(CheckResult& result, const Values& want, DType type, double slack) {
  Values bounds;
  for (const double value : want) bounds.push_back(rounding_error(value, type) + slack);
  result.expect_near("out", result.values, want, bounds);
}

void normalise(std::span<double> head, const Values& weight, const Values& bias, double epsilon) {
  const auto size = static_cast<double>(head.size());
  const double mean = bias.empty() ? 0 : std::accumulate(head.begin(), head.end(), 0.0) / size;
  double variance = 0;
  for (const double value : head) variance += (value - mean) * (value - mean) / size;
  for (size_t d = 0; d < head.size(); ++d) {
    head[d] = (head[d] - mean) / std::sqrt(variance + epsilon) * weight[d];
    if (!bias.empty()) head[d] += bias[d];
  }
}

Values whole_numbers(int seed, size_t count) {
  Values values = noise(seed, count, DType::float32, 2);
  for (double& value : values) value = std::round(value);
  return values;
}

class ChooseKeysRun {
 public:
  ChooseKeysRun(Backend& backend, const ChooseKeysCase& shape)
      : backend_(backend), bench_(backend), shape_(shape) {
    for (const SequenceShape& sequence : shape.sequences) {
      spans_.push_back({rows_, sequence.query_len, sequence.key_len, 0, blocks_});
      rows_ += std::max(sequence.query_len, 1);
      blocks_ += ceil_div(sequence.key_len, kBlockSize);
      most_keys_ = std::max(most_keys_, sequence.key_len);
    }
    tables_.resize(blocks_);
    std::iota(tables_.rbegin(), tables_.rend(), 0);
    queries_ = whole_numbers(1, size_t{1} * rows_ * shape.heads * shape.head_dim);
    weights_ = whole_numbers(2, size_t{1} * rows_ * shape.heads);
    keys_ = whole_numbers(3, size_t{1} * blocks_ * kBlockSize * shape.head_dim);
    if (shape.spoilt_row >= 0)
      std::fill_n(weights_.begin() + shape.spoilt_row * shape.heads, shape.heads, kBlank);
  }

  CheckResult run() {
    const BackendTraits& traits = backend_.traits();
    const int64_t room = int64_t{std::min(shape_.tokens_a_turn, rows_)} * most_keys_;
    const ChooseKeysArgs args{
        .queries =
            bench_.rows(queries_, traits.activation_type, rows_, shape_.heads * shape_.head_dim),
        .weights = bench_.rows(weights_, DType::float32, rows_, shape_.heads),
        .cache = as_cache(bench_.rows(keys_, shape_.cache_type.value_or(traits.weight_type),
                                      blocks_ * kBlockSize, shape_.head_dim)),
        .batch = {.sequences = bench_.put(spans_),
                  .block_tables = bench_.put(tables_),
                  .count = static_cast<int>(spans_.size()),
                  .max_key_len = most_keys_},
        .limit = shape_.limit,
        .scores = reinterpret_cast<float*>(bench_.blank(room * sizeof(float))),
        .score_room = room,
        .spans = reinterpret_cast<SequenceSpan*>(bench_.blank(rows_ * sizeof(SequenceSpan))),
        .slots = reinterpret_cast<int32_t*>(bench_.blank(sizeof(int32_t) * rows_ * shape_.limit))};
    backend_.latents().choose_keys(args);

    CheckResult result{.name = "choose_keys"};
    const std::vector<SequenceSpan> spans = bench_.get(args.spans, rows_);
    const std::vector<int32_t> slots = bench_.get(args.slots, size_t{1} * rows_ * shape_.limit);
    for (const SequenceSpan& span : spans_) {
      if (span.query_len == 0)
        result.expect(spans[span.first_row].query_len == 0, "a padded row has a query");
      for (int query = 0; query < span.query_len; ++query) {
        const int row = span.first_row + query;
        result.expect(is_right(span, row, spans[row], slots),
                      fmt::format("row {} has the wrong keys", row));
      }
    }
    bench_.check_guards(result);
    return result;
  }

 private:
  double score(int row, int slot) const {
    const int dim = shape_.head_dim;
    double sum = 0;
    for (int head = row * shape_.heads; head < (row + 1) * shape_.heads; ++head) {
      const double* query = &queries_[size_t{1} * head * dim];
      const double dot =
          std::inner_product(query, query + dim, &keys_[size_t{1} * slot * dim], 0.0);
      sum += weights_[head] * std::max(dot, 0.0);
    }
    return sum;
  }

  bool is_right(const SequenceSpan& span, int row, const SequenceSpan& given,
                std::span<const int32_t> all_slots) const {
    const int keys = span.key_len - span.query_len + row - span.first_row + 1;
    const int count = std::min(keys, shape_.limit);
    if (given.first_row != row || given.query_len != 1 || given.key_len != count ||
        given.first_slot != 0 || given.table_offset != row * shape_.limit) {
      return false;
    }
    const auto slot_of = [&](int key) {
      return tables_[span.table_offset + key / kBlockSize] * kBlockSize + key % kBlockSize;
    };
    const std::span<const int32_t> slots = all_slots.subspan(given.table_offset, count);
    std::vector<int> best(keys);
    std::iota(best.begin(), best.end(), 0);
    if (row == shape_.spoilt_row) {
      return std::ranges::all_of(
          slots, [&](int slot) { return std::ranges::count(best, slot, slot_of) == 1; });
    }
    Values scores;
    for (const int key : best) scores.push_back(score(row, slot_of(key)));
    std::ranges::stable_sort(best, std::greater(), [&](int key) { return scores[key]; });
    best.resize(count);
    std::ranges::sort(best);
    return std::ranges::equal(best, slots, {}, slot_of);
  }

  Backend& backend_;
  Workbench bench_;
  const ChooseKeysCase& shape_;
  int rows_ = 0;
  int blocks_ = 0;
  int most_keys_ = 0;
  std::vector<SequenceSpan> spans_;
  std::vector<int32_t> tables_;
  Values queries_, weights_, keys_;
};

}  // namespace

CheckResult check_prepare_heads(Backend& backend, const PrepareHeadsCase& shape) {
  constexpr float kEpsilon = 0.01F;
  const BackendTraits& traits = backend.traits();
  const int count = shape.tokens * shape.heads;
  const size_t width = shape.width;
  const Values in = noise(1, count * width, traits.activation_type);
  const Values weight = noise(2, shape.normed, DType::float32);
  const Values bias = noise(3, shape.centred ? shape.normed : 0, DType::float32);
  const Values angles = noise(4, size_t{2} * shape.tokens * shape.pairs, DType::float32);
  const int out_rows = shape.cached ? round_up(3 * count, kBlockSize) : count;
  std::vector<int64_t> places(count);
  Values want(out_rows * width, kBlank);
  for (int index = 0; index < count; ++index) {
    places[index] = !shape.cached ? index : index == 1 ? -1 : out_rows - 1 - 3 * index;
    if (places[index] < 0) continue;
    const std::span head(&want[places[index] * width], width);
    std::copy_n(&in[index * width], width, head.begin());
    normalise(head.first(shape.normed), weight, bias, kEpsilon);
    for (int pair = 0; pair < shape.pairs; ++pair) {
      const double* angle = &angles[index / shape.heads * 2 * shape.pairs + pair];
      double& x = head[shape.first_turned + (shape.adjacent ? 2 * pair : pair)];
      double& y = head[shape.first_turned + (shape.adjacent ? 2 * pair + 1 : pair + shape.pairs)];
      std::tie(x, y) =
          std::pair(x * angle[0] - y * angle[shape.pairs], x * angle[shape.pairs] + y * angle[0]);
    }
  }

  Workbench bench(backend);
  const DType type =
      shape.cached ? shape.cache_type.value_or(traits.weight_type) : traits.activation_type;
  const Rows out = bench.rows({}, type, out_rows, shape.width, 3);
  backend.latents().prepare_heads(
      {.in = by_head(bench.rows(in, traits.activation_type, count, shape.width, 5), shape.heads),
       .heads = shape.heads,
       .normed = shape.normed,
       .weight = bench.floats(weight),
       .bias = shape.centred ? bench.floats(bias) : nullptr,
       .epsilon = kEpsilon,
       .angles = bench.rows(angles, DType::float32, shape.tokens, 2 * shape.pairs),
       .first_turned = shape.first_turned,
       .adjacent = shape.adjacent,
       .out = shape.cached ? HeadRows() : by_head(out, shape.heads),
       .slots = shape.cached ? bench.put(places) : nullptr,
       .cache = shape.cached ? as_cache(out) : CacheView()});
  CheckResult result{.name = "prepare_heads", .values = bench.get(out)};
  expect_rounded(result, want, type, 1e-5);
  bench.check_guards(result);
  return result;
}

CheckResult check_multiply_heads(Backend& backend, const MultiplyHeadsCase& shape) {
  const BackendTraits& traits = backend.traits();
  const int count = shape.tokens * shape.heads;
  const size_t inputs = shape.inputs;
  const size_t outputs = shape.outputs;
  const Values in = noise(1, count * inputs, traits.activation_type);
  const Values weights = noise(2, shape.heads * inputs * outputs, traits.weight_type);
  Values want(count * outputs);
  for (int index = 0; index < count; ++index) {
    const double* matrix = &weights[index % shape.heads * inputs * outputs];
    for (size_t at = 0; at < inputs * outputs; ++at) {
      want[index * outputs + at % outputs] += in[index * inputs + at / outputs] * matrix[at];
    }
  }

  Workbench bench(backend);
  const DType type = traits.activation_type;
  const Rows out = bench.rows({}, type, count, shape.outputs, shape.gap);
  backend.latents().multiply_heads(
      {.in = by_head(bench.rows(in, type, count, shape.inputs, shape.gap), shape.heads),
       .heads = shape.heads,
       .weights = bench.put(weights, traits.weight_type),
       .weight_type = traits.weight_type,
       .out = by_head(out, shape.heads)});
  CheckResult result{.name = "multiply_heads", .values = bench.get(out)};
  expect_rounded(result, want, type, 1e-6 * shape.inputs);
  bench.check_guards(result);
  return result;
}

CheckResult check_choose_keys(Backend& backend, const ChooseKeysCase& shape) {
  return ChooseKeysRun(backend, shape).run();
}

void check_latent_kernels(SelfCheck& run) {
  run("attention with sinks", check_attention,
      {.sequences = {{1, 300}, {20, 30}}, .head_dim = 32, .sinks = 8});
  run("attention with wide heads", check_attention,
      {.sequences = {{1, 260}, {9, 20}}, .query_heads = 2, .head_dim = 512});
  run("latent cache write", check_prepare_heads,
      {.normed = 32, .pairs = 4, .first_turned = 32, .adjacent = true, .cached = true});
  run("product for each head", check_multiply_heads,
      {.tokens = 19, .heads = 2, .inputs = 200, .outputs = 72});
  run("sparse indexer", check_choose_keys, {.sequences = {{1, 150}, {2, 21}}, .heads = 20});
}

}  // namespace lockstep
