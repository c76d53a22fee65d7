#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/range.h"
#include "kernels/check/self_check.h"
#include "kernels/check/workbench.h"
#include "kernels/state_kernels.h"

namespace lockstep {
namespace {

struct StateCase {
  StateRule rule = StateRule::delta;
  StateHeads heads;
  int tokens = 0;  ///< Of the first chunk. It must be at least 3.
};

constexpr float kLeastStep = 0.3F;
constexpr float kMostStep = 1.2F;
constexpr float kEpsilon = 1e-2F;

double silu(double x) { return x / (1 + std::exp(-x)); }

/// One sequence's inputs, and the layer's weights.
struct Problem {
  Problem(const StateCase& shape, int tokens, DType type)
      : heads(shape.heads),
        delta(shape.rule == StateRule::delta),
        gate_width((delta ? 2 : 1) * heads.value_heads),
        in(noise(1, tokens * heads.channels(), type)),
        gates(noise(2, tokens * gate_width, DType::float32, 2)),
        weights(noise(3, kTaps * heads.channels(), DType::float32)),
        bias(delta ? Values(heads.channels()) : noise(4, heads.channels(), DType::float32)),
        step_bias(noise(5, heads.value_heads, DType::float32)),
        rate(noise(6, heads.value_heads, DType::float32, 0.25)),
        skip(noise(7, heads.value_heads, DType::float32)) {
    for (double& each : rate) each = -std::abs(each);
  }

  Values convolved(int token) const {
    const int channels = heads.channels();
    Values row = bias;
    for (int tap = std::max(0, kTaps - 1 - token); tap < kTaps; ++tap) {
      for (int c = 0; c < channels; ++c)
        row[c] += weights[tap * channels + c] * in[(token - kTaps + 1 + tap) * channels + c];
    }
    std::ranges::transform(row, row.begin(), silu);
    for (int head = 0; delta && head < 2 * heads.key_heads; ++head) {
      const auto key = std::span(row).subspan(head * heads.key_dim, heads.key_dim);
      const double squares = std::inner_product(key.begin(), key.end(), key.begin(), 1e-6);
      for (double& each : key)
        each /= std::sqrt(squares * (head < heads.key_heads ? heads.key_dim : 1));
    }
    return row;
  }

  /// What the scan gives for each token, from an empty state.
  Values scanned(int tokens) const {
    const int size = heads.key_dim;
    Values out;
    Values state(heads.value_width() * size);
    for (int token = 0; token < tokens; ++token) {
      const Values row = convolved(token);
      for (int column = 0; column < heads.value_width(); ++column) {
        const int head = column / heads.value_dim;
        const double* own = &gates[token * gate_width + head];
        const double step = std::clamp<double>(std::log1p(std::exp(own[0] + step_bias[head])),
                                               kLeastStep, kMostStep);
        const double* query =
            &row[((heads.first_head + head) / heads.group - heads.first_head / heads.group) * size];
        const double* key = query + heads.key_width();
        const double value = row[2 * heads.key_width() + column];
        double* held = &state[column * size];
        for (int k = 0; k < size; ++k) held[k] *= std::exp(rate[head] * step);
        const double change = delta ? (value - std::inner_product(key, key + size, held, 0.0)) /
                                          (1 + std::exp(-own[heads.value_heads]))
                                    : value * step;
        for (int k = 0; k < size; ++k) held[k] += key[k] * change;
        out.push_back(
            std::inner_product(query, query + size, held, delta ? 0 : skip[head] * value));
      }
    }
    return out;
  }

  StateHeads heads;
  bool delta;
  int gate_width;
  Values in;
  Values gates;
  Values weights;
  Values bias;
  Values step_bias;
  Values rate;
  Values skip;
};

/// A first chunk leaves a state. Two sequences go on from that, in other blocks and then in its
/// own, and drafts leave no trace.
CheckResult check_scan(Backend& backend, const StateCase& shape) {
  const DType type = backend.traits().activation_type;
  const StateHeads& heads = shape.heads;
  const int start = shape.tokens;
  const Problem problem(shape, start + 5, type);
  const Values want = problem.scanned(start + 5);
  double largest = 0;
  for (const double value : want) largest = std::max(largest, std::abs(value));

  Workbench bench(backend);
  StateView view{.slabs = 3, .piece = 52, .first = 20};
  const auto blocks =
      static_cast<int>(ceil_div(view.first + heads.state_size(), view.slabs * view.piece));
  view.num_blocks = 3 * blocks;
  view.pool = reinterpret_cast<float*>(
      bench.blank(sizeof(float) * view.slabs * view.num_blocks * view.piece));
  std::vector<int32_t> tables(view.num_blocks);
  for (int i = 0; i < view.num_blocks; ++i) tables[i] = (blocks - 1 - i % blocks) * 3 + i / blocks;
  const int32_t* block_tables = bench.put(tables);

  CheckResult result;
  struct Chunk {
    Range tokens;
    int from;
    int to;
    int drafts = 0;
  };
  const auto run = [&](std::initializer_list<Chunk> chunks) {
    const auto append = [](Values& to, const Values& from, Range part) {
      to.insert(to.end(), from.begin() + part.first, from.begin() + part.end());
    };
    Values in;
    Values gates;
    Values expected;
    std::vector<StateSpan> spans(1);  // One that only pads the batch.
    int rows = 0;
    int longest = 0;
    for (const auto& [tokens, from, to, drafts] : chunks) {
      append(in, problem.in, tokens.times(heads.channels()));
      append(gates, problem.gates, tokens.times(problem.gate_width));
      append(expected, want, tokens.times(heads.value_width()));
      spans.push_back({rows, tokens.count, from, to, drafts});
      rows += tokens.count;
      longest = std::max(longest, tokens.count);
    }
    const StateBatch batch{bench.put(spans), block_tables, static_cast<int>(spans.size()), longest};
    const Rows qkv = bench.rows({}, DType::float32, rows, heads.channels(), 3);
    backend.states().convolve({.in = bench.rows(in, type, rows, heads.channels(), 1),
                               .weights = bench.floats(problem.weights),
                               .bias = problem.delta ? nullptr : bench.floats(problem.bias),
                               .state = view,
                               .batch = batch,
                               .out = qkv});
    backend.states().scan({.rule = shape.rule,
                           .heads = heads,
                           .qkv = qkv,
                           .gates = bench.rows(gates, DType::float32, rows, problem.gate_width),
                           .step_bias = bench.floats(problem.step_bias),
                           .rate = bench.floats(problem.rate),
                           .skip = bench.floats(problem.skip),
                           .least_step = kLeastStep,
                           .most_step = kMostStep,
                           .state = view,
                           .batch = batch});
    const Values all = bench.get(qkv);
    Values got;
    for (int row = 0; row < rows; ++row)
      append(got, all, {row * heads.channels() + 2 * heads.key_width(), heads.value_width()});
    result.expect_near("the output", got, expected, 2e-5 * largest);
    append(result.values, got, {0, static_cast<int>(got.size())});
  };
  run({{{0, 2}, -1, -1}, {{0, start}, -1, 0}});
  run({{{start, 1}, 0, blocks}, {{start, 4}, 0, 2 * blocks, 2}});
  run({{{start + 1, 4}, blocks, blocks, 3}, {{start + 2, 3}, 2 * blocks, 2 * blocks}});
  run({{{start + 2, 1}, blocks, blocks}, {{start, 5}, 0, 0}});
  bench.check_guards(result);
  return result;
}

/// The rank has heads 2 to 4 of 6, and Mamba's norms span 3.
CheckResult check_gated_norm(Backend& backend, const StateCase& shape) {
  constexpr int kAllHeads = 6;
  const DType type = backend.traits().activation_type;
  const DType square_type = mean_square_type(backend.traits().partial_type);
  const StateHeads& heads = shape.heads;
  const bool before = shape.rule == StateRule::delta;
  const int spanned = before ? 1 : 3;
  const int rows = shape.tokens;
  const int width = heads.value_width();
  const Values values = noise(1, rows * width, DType::float32);
  const Values gate = noise(2, rows * width, type, 3);
  const Values weight = noise(3, width, DType::float32);
  const auto head_of = [&](int i) {
    return i / width * kAllHeads + heads.first_head + i % width / heads.value_dim;
  };
  Values squares(rows * kAllHeads);
  for (int i = 0; i < rows * width; ++i)
    squares[head_of(i)] += std::pow(values[i] * (before ? 1 : silu(gate[i])), 2);

  Workbench bench(backend);
  CheckResult result;
  const GateHeadsArgs gated{.heads = heads,
                            .values = bench.rows(values, DType::float32, rows, width, 5),
                            .gate = bench.rows(gate, type, rows, width, 1),
                            .squares_before = before,
                            .squares = bench.rows({}, square_type, rows, kAllHeads)};
  backend.states().gate_heads(gated);
  result.expect_near("the squares", bench.get(gated.squares), squares, 1e-5 * heads.value_dim);

  std::ranges::replace(squares, 0, 7);  // The other ranks' part.
  const Rows out = bench.rows({}, type, rows, width, 2);
  backend.states().norm_heads({.heads = heads,
                               .values = gated.values,
                               .squares = bench.rows(squares, square_type, rows, kAllHeads),
                               .heads_per_norm = spanned,
                               .weight = bench.floats(weight),
                               .epsilon = kEpsilon,
                               .out = out});
  Values want(values.size());
  Values bounds(values.size());
  for (int i = 0; i < rows * width; ++i) {
    const double* first = &squares[head_of(i) - head_of(i) % spanned];
    const double mean = std::accumulate(first, first + spanned, 0.0) / (spanned * heads.value_dim);
    want[i] = values[i] * silu(gate[i]) * weight[i % width] / std::sqrt(mean + kEpsilon);
    bounds[i] = rounding_error(want[i], type) + 2e-5;
  }
  result.values = bench.get(out);
  result.expect_near("the output", result.values, want, bounds);
  bench.check_guards(result);
  return result;
}

}  // namespace

void check_state_kernels(SelfCheck& run) {
  // These are value heads 2 to 4, whose key heads 0 and 1 each serve three.
  const auto heads = [](int key_dim, int value_dim) {
    return StateHeads{3, 2, 3, 2, key_dim, value_dim};
  };
  run("delta-net scan", check_scan, {StateRule::delta, heads(128, 40), 35});
  run("delta-net scan, odd sizes", check_scan, {StateRule::delta, heads(130, 5), 3});
  run("Mamba scan", check_scan, {StateRule::mamba, heads(18, 33), 18});
  run("Mamba scan, large state", check_scan, {StateRule::mamba, heads(256, 20), 4});
  run("norm, then gate", check_gated_norm, {StateRule::delta, heads(0, 40), 3});
  run("gate, then grouped norm", check_gated_norm, {StateRule::mamba, heads(0, 21), 3});
}

}  // namespace lockstep
