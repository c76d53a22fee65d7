// Activations are quantised once, in the weights' groups, and then all threads read them.

#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/quantized_sweep.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

using quantized::Layout;

/// How far ahead a lone panel of int4 is read.
constexpr size_t kPrefetchBytes = 2048;
/// Less work than this is not worth another thread's time.
constexpr int64_t kLeastTaskProducts = 65536;
/// Above this many, threads take several tasks each, so that uneven speeds even out.
constexpr int64_t kAmpleTaskProducts = int64_t{512} << 10;
constexpr int kMostTasksPerThread = 16;
/// With this many sets of streams for each task, whole sets can be dealt about evenly.
constexpr int kLeastSets = 3;

/// Each group has its own scale, so an outlier coarsens only its neighbours. If the group is not
/// finite its scale is NaN, and so is every output that it feeds.
HWY_INLINE void quantize_group(const float* from, int count, bool in_halves, InputGroup& to) {
  constexpr int kVectors = kGroup / kLanes;
  Floats values[kVectors];
  // As integers, NaN is the largest of magnitudes.
  Ints magnitudes = hn::Zero(kInts);
  LOCKSTEP_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    values[i] = i * kLanes < count ? load_some(from + i * kLanes, count - i * kLanes) : splat(0);
    magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(values[i])));
  }
  const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, magnitudes)));
  const Floats inverse = splat(127 / std::max(largest, 1e-30F));
  Ints sums = hn::Zero(kInts);
  Ints first_half = sums;
  LOCKSTEP_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    // Adding this rounds to an integer, and leaves that in the low bits.
    const Floats magic = splat(0x1.8p23F);
    const Ints rounded = hn::BitCast(kInts, hn::MulAdd(values[i], inverse, magic));
    const Ints codes = hn::ShiftRight<24>(hn::ShiftLeft<24>(rounded));
    hn::StoreU(hn::DemoteTo(SameLanes<int8_t>(), codes), SameLanes<int8_t>(),
               to.codes + i * kLanes);
    sums += codes;
    if (2 * (i + 1) == kVectors) first_half = sums;
  }
  const int32_t sum = hn::GetLane(hn::SumOfLanes(kInts, sums));
  to.scale = largest * (1.0F / 127) + largest * 0;
  to.int8_start = -quantized::Int8::kZero * sum;
  to.quarter_sum = static_cast<float>(sum) / 4;
  to.first_half_quarter_sum =
      in_halves ? static_cast<float>(hn::GetLane(hn::SumOfLanes(kInts, first_half))) / 4 : 0;
}

const QuantizedMethod& method_for(Quantization type, bool has_vnni, int rows) {
  if (type == Quantization::fp4)
    return has_vnni ? kTiles<Fp4, VnniDot<Fp4>> : kTiles<Fp4, PlainDot<Fp4>>;
  return *quantized::with_format(type, [&]<typename Format>(Format) {
    if (has_vnni) return &kTiles<Format, VnniDot<Format>>;
    return rows > 2 * kQuantizedRows ? &kSweep<Format> : &kTiles<Format, PlainDot<Format>>;
  });
}

/// Rows go evenly into tiles, and tiles into blocks that fit in a core's cache. A task is one block
/// and a share of the panels.
class QuantizedProduct {
 public:
  QuantizedProduct(Context& context, const MatmulArgs& args)
      : args_(args),
        weights_(static_cast<const quantized::Weights&>(*args.weight)),
        layout_(weights_.layout),
        method_(method_for(layout_.form.codes, context.has_vnni, args.in.count)),
        reading_(context.reading),
        block_bytes_(ceil_div(layout_.panel_bytes, layout_.blocks)),
        row_bytes_(layout_.blocks * method_.input_bytes),
        inputs_(context.workspace.reserve<std::byte>(args.in.count * row_bytes_)),
        tiles_(ceil_div(args.in.count, method_.most_rows)),
        tile_rows_(round_up(ceil_div(args.in.count, tiles_), sweeps() ? 2 : 1)) {
    const size_t tile_bytes = std::max<size_t>(tile_rows_ * row_bytes_, 1);
    blocks_ = ceil_div(tiles_, std::max<size_t>(context.core_cache_bytes / 2 / tile_bytes, 1));
    const int64_t products = int64_t{args.in.count} * layout_.inputs * layout_.outputs;
    const int threads = std::clamp<int64_t>(products / kLeastTaskProducts, 1, context.pool.size());
    const int streams = quantized_streams(tile_rows_);
    const int most = streams > 1 ? std::clamp(layout_.panels / (kLeastSets * streams * threads), 1,
                                              kMostTasksPerThread)
                                 : kMostTasksPerThread;
    const int each = std::clamp<int64_t>(products / threads / kAmpleTaskProducts, 1, most);
    shares_ = threads == 1 ? 1 : std::min(threads * ceil_div(each, blocks_), layout_.panels);
  }

  void run(ThreadPool& pool) const {
    for_each_row(pool, args_.in.count, layout_.inputs, [&](int row) { quantize_row(row); });
    pool.run(blocks_ * shares_, [&](int task, int /*thread*/) {
      const Range tiles = share_of(tiles_, task / shares_, blocks_);
      const Range panels = panels_of(task % shares_);
      if (tiles.count == 1) return stream_panels(rows_of(tiles.first), panels);
      for (int panel = panels.first; panel < panels.end(); ++panel) reuse_panel(tiles, panel);
    });
  }

 private:
  /// The outputs that one call of a kernel makes.
  struct Tile {
    Range rows;
    int first_panel = 0;
    int panels = 1;
    int panel_step = 1;
  };

  bool sweeps() const { return method_.most_rows > kQuantizedRows; }
  Range rows_of(int tile) const {
    return Range::between(tile * tile_rows_, std::min((tile + 1) * tile_rows_, args_.in.count));
  }
  /// Whole sets of streams, where the shares can still be about even.
  Range panels_of(int share) const {
    const int streams = quantized_streams(tile_rows_);
    const int set = layout_.panels >= kLeastSets * streams * shares_ ? streams : 1;
    const Range sets = share_of(ceil_div(layout_.panels, set), share, shares_);
    return Range::between(sets.first * set, std::min(sets.end() * set, layout_.panels));
  }
  std::byte* inputs_of(Range rows) const { return inputs_ + rows.first * row_bytes_; }

  void quantize_row(int row) const {
    const Range rows = rows_of(row / tile_rows_);
    std::byte* to = inputs_of(rows) + (row - rows.first) * method_.input_bytes;
    const size_t pitch = rows.count * method_.input_bytes;
    const float* from = row_of<float>(args_.in, row);
    const bool in_halves = layout_.form.codes == Quantization::fp4;
    // In batches, so that a group's stores have landed by the time that it is read again.
    InputGroup batch[16];
    int count = 0;
    const auto convert = [&] {
      method_.convert(batch, count, to, pitch);
      to += std::exchange(count, 0) * pitch;
    };
    for (int block = 0, start = 0; block < layout_.blocks; start += layout_.unit) {
      for (int index = 0; index < layout_.unit_blocks && block < layout_.blocks; ++index, ++block) {
        const Range span = layout_.span_in(start, index);
        // A constant count leaves out the masks.
        span.count == kGroup
            ? quantize_group(from + span.first, kGroup, in_halves, batch[count])
            : quantize_group(from + span.first, span.count, in_halves, batch[count]);
        if (++count == std::ssize(batch)) convert();
      }
    }
    convert();
  }

  /// Each weight is used once. The panels are dealt into a few long runs, read side by side.
  void stream_panels(Range rows, Range panels) const {
    const int streams = sweeps() ? 1 : quantized_streams(rows.count);
    const int run = streams > 1 ? panels.count / streams : 0;
    const size_t ahead =
        layout_.form.codes == Quantization::int8 ? reading_.lone_int8_bytes : kPrefetchBytes;
    const auto stream = [&](const Tile& tile) {
      multiply(tile, weights_.panel(tile.first_panel) + ahead, block_bytes_);
    };
    for (int i = 0; i < run; ++i) stream({rows, panels.first + i, streams, run});
    for (int rest = panels.first + run * streams; rest < panels.end(); ++rest) stream({rows, rest});
  }

  /// Every tile uses the panel, and prefetches its part of the next one.
  void reuse_panel(Range tiles, int panel) const {
    const size_t step = ceil_div(block_bytes_, tiles.count);
    for (int i = 0; i < tiles.count; ++i) {
      multiply({rows_of(tiles.first + i), panel},
               weights_.panel(panel + 1) + i * step * layout_.blocks, step);
    }
  }

  void prefetch_outputs(Range rows, int column) const {
    const size_t size = size_of(args_.out.dtype);
    for (int row = rows.first; row < rows.end(); ++row) {
      const std::byte* out =
          static_cast<const std::byte*>(args_.out.data) + (row * args_.out.stride + column) * size;
      for (size_t at = 0; at < kPanel * size; at += kCacheLine) prefetch(out + at);
    }
  }

  void multiply(const Tile& tile, const std::byte* ahead, size_t ahead_step) const {
    const Range rows = tile.rows;
    const auto columns_of = [&](int index) {
      const int first = (tile.first_panel + index * tile.panel_step) * kPanel;
      return Range::between(first, std::min(first + kPanel, layout_.outputs));
    };
    for (int i = 0; i < tile.panels; ++i) prefetch_outputs(rows, columns_of(i).first);
    alignas(kCacheLine) float sums[kSweepRows * kPanel];
    alignas(kCacheLine) double totals[kSweepRows * kPanel];
    const bool in_units = args_.unit > 0;
    std::fill_n(sums, tile.panels * rows.count * kPanel, 0.0F);
    if (in_units) std::fill_n(totals, tile.panels * rows.count * kPanel, 0.0);
    const QuantizedKernel kernel =
        method_.kernels[std::min(rows.count, kQuantizedRows) - 1][tile.panels > 1 ? 1 : 0];
    kernel({.layout = layout_,
            .in = inputs_of(rows),
            .rows = rows.count,
            .panel = weights_.panel(tile.first_panel),
            .panels = tile.panels,
            .panel_pitch = tile.panel_step * layout_.panel_bytes,
            .sums = sums,
            .totals = in_units ? totals : nullptr,
            .ahead = ahead,
            .ahead_step = ahead_step,
            .leads = {reading_.near_bytes, reading_.far_bytes}});
    for (int i = 0, at = 0; i < tile.panels; ++i) {
      const Range columns = columns_of(i);
      for (int row = rows.first; row < rows.end(); ++row, at += kPanel) {
        in_units ? write_line(args_, row, columns, totals + at)
                 : write_line(args_, row, columns, sums + at);
      }
    }
  }

  const MatmulArgs& args_;
  const quantized::Weights& weights_;
  const Layout& layout_;
  const QuantizedMethod& method_;
  ReadTuning reading_;
  size_t block_bytes_;  ///< With its share of the headers.
  size_t row_bytes_;
  std::byte* inputs_;  ///< For each tile, input groups: [groups, rows].
  int tiles_;
  int tile_rows_;
  int blocks_;
  int shares_;
};

}  // namespace

void quantized_matmul(Context& context, const MatmulArgs& args) {
  QuantizedProduct(context, args).run(context.pool);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
