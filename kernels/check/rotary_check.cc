#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/arithmetic.h"
#include "kernels/check/layer_checks.h"
#include "kernels/check/workbench.h"

namespace lockstep {
namespace {

constexpr float kEpsilon = 1e-2F;

constexpr int kGrowthPeriod = 2;

/// Over one head, or all of them.
Values norm_weight(bool for_keys, const RotateAndCacheCase& shape) {
  const int heads = shape.kv_heads * (for_keys ? 1 : shape.group);
  return noise(for_keys ? 4 : 3, (shape.across_heads ? heads : 1) * shape.head_dim, DType::float32);
}

/// Each run of the weight's size in [first, end).
void normalise(double* first, const double* end, const Values& weight) {
  for (; first < end; first += weight.size()) {
    const double squares = std::inner_product(first, first + weight.size(), first, 0.0);
    const double rms = std::sqrt(squares / static_cast<double>(weight.size()) + kEpsilon);
    for (size_t d = 0; d < weight.size(); ++d) first[d] *= weight[d] / rms;
  }
}

/// Token t is at position t.
Values turned(Values qkv, const Values& angles, int query_heads, const RotateAndCacheCase& shape) {
  for (int t = 0; t < shape.tokens; ++t) {
    double* queries = &qkv[t * (qkv.size() / shape.tokens)];
    double* keys = queries + query_heads * shape.head_dim;
    double* values = keys + shape.kv_heads * shape.head_dim;
    if (shape.head_norms) {
      normalise(queries, keys, norm_weight(false, shape));
      normalise(keys, values, norm_weight(true, shape));
    }
    if (shape.value_norm) normalise(values, values + (values - keys), Values(shape.head_dim, 1));
    const int periods = t / kGrowthPeriod;
    for (double& query : std::span(queries, keys))
      query *= 1 + shape.query_growth * std::log1p(periods);
    for (int h = 0; h < query_heads + shape.kv_heads; ++h) {
      double* head = queries + h * shape.head_dim;
      for (int n = 0; n < shape.pairs; ++n) {
        const double cos = angles[2 * t * shape.pairs + n];
        const double sin = angles[(2 * t + 1) * shape.pairs + n];
        const double x = head[n];
        const double y = head[n + shape.pairs];
        head[n] = x * cos - y * sin;
        head[n + shape.pairs] = y * cos + x * sin;
      }
    }
  }
  return qkv;
}

struct SlotContents {
  Values keys;    ///< [head_dim, kv_heads]
  Values values;  ///< [head_dim, kv_heads, head_dim], every row the same.
};

/// Attends to one slot alone, with each unit vector as a query: the output is the slot's value,
/// and the log-sum-exp one element of its key.
SlotContents read_slot(Backend& backend, const CacheView& cache, int64_t slot, int kv_heads,
                       int dim) {
  const DType type = backend.traits().activation_type;
  const int width = kv_heads * dim;
  Values units(static_cast<size_t>(dim) * width);
  for (int i = 0; i < dim * kv_heads; ++i) units[i * dim + i / kv_heads] = 1;
  const int offset = static_cast<int>(slot % cache.block_size);
  // The mask keeps the last key alone.
  Values mask(offset + 1);
  mask.back() = 1;

  Workbench bench(backend);
  const Rows out = bench.rows({}, type, dim, width);
  const Rows scores = bench.rows({}, DType::float32, dim, kv_heads);
  const std::vector<SequenceSpan> span = {{.query_len = dim, .key_len = offset + 1}};
  const std::vector<int32_t> table = {static_cast<int32_t>(slot / cache.block_size)};
  backend.attend(
      {.query = {bench.put(units, type), type, 0, width, dim},
       .cache = cache,
       .heads = {.query_heads = kv_heads, .kv_heads = kv_heads, .head_dim = dim},
       .batch = {bench.put(span), bench.put(table), 1, 0, dim, dim, offset + 1},
       .score = {.window_right = -1, .mask = {bench.put(mask, DType::uint8), DType::uint8}},
       .out = {out.data, type, 0, width, dim},
       .log_sum_exp = {scores.data, DType::float32, 0, kv_heads, 1}});
  return {bench.get(scores), bench.get(out)};
}

}  // namespace

CheckResult check_rotate_and_cache(Backend& backend, const RotateAndCacheCase& shape) {
  const DType type = backend.traits().activation_type;
  const DType cache_type = shape.cache_type.value_or(backend.traits().weight_type);
  const int dim = shape.head_dim;
  const int query_heads = shape.queries ? shape.group * shape.kv_heads : 0;
  const int width = (query_heads + 2 * shape.kv_heads) * dim;
  const Values qkv = noise(1, static_cast<size_t>(shape.tokens) * width, type);
  const Values angles = noise(2, 2 * shape.tokens * shape.pairs, DType::float32);
  const Values want = turned(qkv, angles, query_heads, shape);

  // The slots start in the second block, with none left empty between them.
  std::vector<int64_t> slots(shape.tokens);
  int64_t end = shape.block_size;
  for (int t = shape.tokens - 1; t >= 0; --t) slots[t] = t % 4 == 3 ? -1 : end++;
  const CacheShape pool{cache_type, shape.block_size, shape.kv_heads, dim};
  const auto blocks = static_cast<int>(ceil_div(end, shape.block_size));
  const size_t block_bytes = Backend::block_bytes(pool);

  Workbench bench(backend);
  std::byte* memory = bench.blank(blocks * block_bytes);
  std::vector<int32_t> positions(shape.tokens);
  std::iota(positions.begin(), positions.end(), 0);
  void* squares = shape.across_heads ? bench.blank(2 * sizeof(double) * shape.tokens) : nullptr;
  const RotateAndCacheArgs args{
      .qkv = bench.rows(qkv, type, shape.tokens, width, shape.gap),
      .heads = {query_heads, shape.kv_heads, shape.group, 0, dim},
      .angles = bench.rows(angles, DType::float32, shape.tokens, 2 * shape.pairs, shape.gap),
      .slots = bench.put(slots),
      .cache = backend.cache_view(pool, memory, blocks),
      .query_norm = shape.head_norms ? bench.floats(norm_weight(false, shape)) : nullptr,
      .key_norm = shape.head_norms ? bench.floats(norm_weight(true, shape)) : nullptr,
      .epsilon = kEpsilon,
      .mean_squares = squares,
      .value_norm = shape.value_norm,
      .query_growth = shape.query_growth,
      .growth_period = kGrowthPeriod,
      .positions = bench.put(positions)};
  if (shape.across_heads) backend.mean_squares({args.qkv, args.heads, query_heads, squares});
  backend.rotate_and_cache(args);

  CheckResult result{.name = "rotate_and_cache"};
  const auto expect = [&](std::string_view what, double got, double exact, DType stored) {
    result.expect_near(what, {got}, {exact},
                       rounding_error(exact, type) + rounding_error(exact, stored) + 1e-6);
  };
  result.values = bench.get(args.qkv);
  for (int t = 0; t < shape.tokens; ++t) {
    if (slots[t] < 0 || shape.kv_heads == 0) continue;
    const double* row = &want[t * width];
    for (int i = 0; i < query_heads * dim; ++i) {
      expect("a query", result.values[t * width + i], row[i], DType::float32);
    }
    const SlotContents held = read_slot(backend, args.cache, slots[t], shape.kv_heads, dim);
    for (int i = 0; i < shape.kv_heads * dim; ++i) {
      expect("a key", held.keys[i % dim * shape.kv_heads + i / dim], row[query_heads * dim + i],
             cache_type);
      expect("a value", held.values[i], row[(query_heads + shape.kv_heads) * dim + i], cache_type);
    }
  }
  result.expect(std::ranges::all_of(bench.get(memory, block_bytes),
                                    [](std::byte byte) { return byte == std::byte{0xff}; }),
                "a block that no slot names was written");
  bench.check_guards(result);
  return result;
}

}  // namespace lockstep
