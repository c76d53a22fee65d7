// Recurrent layers, token by token: each number of a state is one chain of float32 operations, so
// no bits depend on where chunks are cut.

#include "kernels/state_kernels.h"

#include <cmath>

#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/norm.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// A head's matrix is stored, and scanned, in strips of so many columns, which stay in the
/// first-level cache through a chunk.
constexpr int kStripVectors = 2;
constexpr int kStrip = kStripVectors * kLanes;
constexpr int kChannelTile = 256;

/// One layer's part of one sequence's state, in the pool.
class StoredState {
 public:
  StoredState(const StateView& view, const StateBatch& batch, int table)
      : view_(view), table_(table < 0 ? nullptr : batch.block_tables + table) {}

  void read(int first, int count, float* to) const {
    if (table_ == nullptr) std::fill_n(to, count, 0.0F);
    for_each_run(first, count, [&](float* run, int size) { to = std::copy_n(run, size, to); });
  }

  void write(const float* from, int first, int count) const {
    for_each_run(first, count, [&](float* run, int size) {
      std::copy_n(from, size, run);
      from += size;
    });
  }

 private:
  template <typename Visitor>
  void for_each_run(int first, int count, const Visitor& visit) const {
    for (int at = view_.first + first, end = at + count; table_ != nullptr && at < end;) {
      const int piece = at / view_.piece;
      const int size = std::min(end, (piece + 1) * view_.piece) - at;
      const int64_t block =
          int64_t{piece % view_.slabs} * view_.num_blocks + table_[piece / view_.slabs];
      visit(view_.pool + block * view_.piece + at % view_.piece, size);
      at += size;
    }
  }

  const StateView& view_;
  const int32_t* table_;
};

HWY_INLINE Floats silu(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), x * small, x) / (splat(1) + small);
}

void convolve_tile(const ConvolveArgs& args, const StateSpan& span, Range tile) {
  constexpr int kTail = kTaps - 1;
  const int channels = args.in.width;
  float tail[kTail * kChannelTile];
  StoredState(args.state, args.batch, span.from).read(kTail * tile.first, kTail * tile.count, tail);
  const auto input = [&](int token) -> const float* {
    return token < 0 ? tail + (kTail + token) * tile.count
                     : row_of<float>(args.in, span.first_row + token) + tile.first;
  };
  for (int token = 0; token < span.count; ++token) {
    const float* rows[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) rows[tap] = input(token - kTail + tap);
    float* out = row_of<float>(args.out, span.first_row + token) + tile.first;
    for (int i = 0; i < tile.count; i += kLanes) {
      const int left = tile.count - i;
      Floats sum = args.bias != nullptr ? load_some(args.bias + tile.first + i, left) : splat(0);
      for (int tap = 0; tap < kTaps; ++tap) {
        sum = hn::MulAdd(load_some(args.weights + tap * channels + tile.first + i, left),
                         load_some(rows[tap] + i, left), sum);
      }
      store_some(silu(sum), out + i, left);
    }
  }
  const StoredState after(args.state, args.batch, span.to);
  const int kept = span.count - span.drafts;
  for (int row = 0; row < kTail; ++row) {
    after.write(input(kept - kTail + row), kTail * tile.first + row * tile.count, tile.count);
  }
}

/// What one token does to one head.
struct Gates {
  float decay;
  float gain;
};

/// Also makes the delta rule's queries and keys unit vectors.
void prepare_row(const ScanArgs& args, int row, Gates* gates) {
  const StateHeads& heads = args.heads;
  const bool delta = args.rule == StateRule::delta;
  const float* raw = row_of<float>(args.gates, row);
  for (int head = 0; head < heads.value_heads; ++head) {
    const double x = raw[head] + args.step_bias[head];
    const double step =
        std::clamp<double>(x > 30 ? x : std::log1p(std::exp(x)), args.least_step, args.most_step);
    const double gain = delta ? 1 / (1 + std::exp(-double{raw[heads.value_heads + head]})) : step;
    gates[head] = {static_cast<float>(std::exp(args.rate[head] * step)), static_cast<float>(gain)};
  }
  for (int head = 0; delta && head < 2 * heads.key_heads; ++head) {
    float* key = row_of<float>(args.qkv, row) + head * heads.key_dim;
    const auto size = static_cast<float>(head < heads.key_heads ? heads.key_dim : 1);
    const Floats scale = splat(1 / std::sqrt((sum_of_squares(key, heads.key_dim) + 1e-6F) * size));
    for (int i = 0; i < heads.key_dim; i += kLanes) {
      store_some(load_some(key + i, heads.key_dim - i) * scale, key + i, heads.key_dim - i);
    }
  }
}

/// Runs some columns of a head through some rows. `strip` is [key_dim, kStrip].
template <bool kDelta>
void scan_strip(const ScanArgs& args, Range rows, int head, Range columns, const Gates* gates,
                float* strip) {
  const StateHeads& heads = args.heads;
  const int size = heads.key_dim;
  const int key_head = (heads.first_head + head) / heads.group - heads.first_head / heads.group;
  const auto key_of = [&](int row) {
    return row_of<float>(args.qkv, row) + heads.key_width() + key_head * size;
  };
  // What the state holds for a token's key is summed while the token before writes it.
  Floats held[kStripVectors];
  for (Floats& sum : held) sum = splat(0);
  for (int k = 0; kDelta && k < size; ++k) {
    for (int v = 0; v < kStripVectors; ++v) {
      held[v] =
          hn::MulAdd(load(strip + k * kStrip + v * kLanes), splat(key_of(rows.first)[k]), held[v]);
    }
  }
  for (int row = rows.first, end = row + rows.count; row < end; ++row) {
    const float* key = key_of(row);
    const float* query = key - heads.key_width();
    const float* next_key = key_of(std::min(row + 1, end - 1));
    float* place = row_of<float>(args.qkv, row) + 2 * heads.key_width() + head * heads.value_dim +
                   columns.first;
    const Gates& own = gates[row * heads.value_heads + head];
    const Floats decay = splat(own.decay);
    Floats change[kStripVectors];
    Floats out[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v) {
      const int left = columns.count - v * kLanes;
      const Floats value = left > 0 ? load_some(place + v * kLanes, left) : splat(0);
      change[v] = (kDelta ? hn::NegMulAdd(held[v], decay, value) : value) * splat(own.gain);
      out[v] = kDelta ? splat(0) : value * splat(args.skip[head]);
      held[v] = splat(0);
    }
    for (int k = 0; k < size; ++k) {
      const Floats key_k = splat(key[k]);
      const Floats query_k = splat(query[k]);
      const Floats next_k = splat(next_key[k]);
      LOCKSTEP_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* at = strip + k * kStrip + v * kLanes;
        const Floats state = hn::MulAdd(key_k, change[v], load(at) * decay);
        store(state, at);
        out[v] = hn::MulAdd(state, query_k, out[v]);
        if (kDelta) held[v] = hn::MulAdd(state, next_k, held[v]);
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      const int left = columns.count - v * kLanes;
      if (left > 0) store_some(out[v], place + v * kLanes, left);
    }
  }
}

void scan_head(const ScanArgs& args, const StateSpan& span, int head, const Gates* gates) {
  const StateHeads& heads = args.heads;
  const StoredState before(args.state, args.batch, span.from);
  const StoredState after(args.state, args.batch, span.to);
  const auto scan = args.rule == StateRule::delta ? scan_strip<true> : scan_strip<false>;
  const int kept = span.count - span.drafts;
  alignas(kCacheLine) float strip[kLargestStateKey * kStrip];
  for (int column = 0; column < heads.value_dim; column += kStrip) {
    const Range columns{column, std::min(kStrip, heads.value_dim - column)};
    const int first = heads.tail_size() + head * heads.matrix_size() + column * heads.key_dim;
    // A short strip is stored densely, and so moves row by row.
    const bool whole = columns.count == kStrip;
    const int runs = whole ? 1 : heads.key_dim;
    const int run = whole ? heads.key_dim * kStrip : columns.count;
    if (!whole) std::fill_n(strip, heads.key_dim * kStrip, 0.0F);
    for (int i = 0; i < runs; ++i) before.read(first + i * run, run, strip + i * kStrip);
    scan(args, {span.first_row, kept}, head, columns, gates, strip);
    for (int i = 0; i < runs; ++i) after.write(strip + i * kStrip, first + i * run, run);
    if (span.drafts > 0)
      scan(args, {span.first_row + kept, span.drafts}, head, columns, gates, strip);
  }
}

void gate_row(const GateHeadsArgs& args, int row) {
  const int size = args.heads.value_dim;
  auto* squares = row_of<double>(args.squares, row);
  std::fill_n(squares, args.squares.width, 0.0);
  for (int head = 0; head < args.heads.value_heads; ++head) {
    float* values = row_of<float>(args.values, row) + head * size;
    const float* gate = row_of<float>(args.gate, row) + head * size;
    double& own = squares[args.heads.first_head + head];
    if (args.squares_before) own = sum_of_squares(values, size);
    for (int i = 0; i < size; i += kLanes) {
      store_some(load_some(values + i, size - i) * silu(load_some(gate + i, size - i)), values + i,
                 size - i);
    }
    if (!args.squares_before) own = sum_of_squares(values, size);
  }
}

void norm_row(const NormHeadsArgs& args, int row) {
  const int size = args.heads.value_dim;
  for (int head = 0; head < args.heads.value_heads; ++head) {
    const int first = (args.heads.first_head + head) / args.heads_per_norm * args.heads_per_norm;
    const double* squares = row_of<double>(args.squares, row) + first;
    double sum = 0;
    for (int other = 0; other < args.heads_per_norm; ++other) sum += squares[other];
    normalize({.weight = args.weight + head * size,
               .epsilon = args.epsilon,
               .mean_square = static_cast<float>(sum / (args.heads_per_norm * size))},
              row_of<float>(args.values, row) + head * size, size,
              row_of<float>(args.out, row) + head * size);
  }
}

}  // namespace
}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();

namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

class CpuStateKernels final : public StateKernels {
 public:
  explicit CpuStateKernels(Context& context) : context_(context) {}

  void convolve(const ConvolveArgs& args) override {
    const int tiles = ceil_div(args.in.width, kChannelTile);
    const int64_t cost = int64_t{args.batch.longest} * kChannelTile * kTaps;
    for_each_row(context_.pool, tiles, cost * args.batch.count, [&](int tile) {
      const int first = tile * kChannelTile;
      for (int index = 0; index < args.batch.count; ++index) {
        const StateSpan& span = args.batch.spans[index];
        if (span.count == 0) continue;
        convolve_tile(args, span, {first, std::min(kChannelTile, args.in.width - first)});
      }
    });
  }

  StateOrder state_order() const override {
    return {.channel_tile = kChannelTile, .strip = kStrip, .key_multiple = 1};
  }

  void scan(const ScanArgs& args) override {
    const int heads = args.heads.value_heads;
    auto* gates = context_.workspace.reserve<Gates>(size_t{1} * args.qkv.count * heads);
    for_each_row(context_.pool, args.qkv.count, args.qkv.width,
                 [&](int row) { prepare_row(args, row, gates + row * heads); });
    // The longest spans are last in a batch.
    context_.pool.run(args.batch.count * heads, [&](int task, int /*thread*/) {
      const StateSpan& span = args.batch.spans[args.batch.count - 1 - task / heads];
      if (span.count > 0) scan_head(args, span, task % heads, gates);
    });
  }

  void gate_heads(const GateHeadsArgs& args) override {
    for_each_row(context_.pool, args.values.count, args.values.width,
                 [&](int row) { gate_row(args, row); });
  }

  void norm_heads(const NormHeadsArgs& args) override {
    for_each_row(context_.pool, args.values.count, args.values.width,
                 [&](int row) { norm_row(args, row); });
  }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<StateKernels> make_state_kernels(Context& context) {
  return std::make_unique<CpuStateKernels>(context);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
