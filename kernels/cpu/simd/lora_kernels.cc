#include "kernels/lora_kernels.h"

#include "core/arithmetic.h"
#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

constexpr int kTaskPanels = 8;
/// B is read once and in order, in runs too short for the chip to find by itself.
constexpr int kAheadElements = 2048;

/// One tile's work on one part.
struct Job {
  Job(const LoraArgs& all, int index)
      : args(all),
        tile(all.tiles[index / all.parts.count]),
        first_low(index % all.parts.count * all.max_rank) {
    if (tile.slot < 0) return;
    slot = all.slots + tile.slot * all.slot_bytes;
    part = reinterpret_cast<const LoraPart*>(slot)[all.parts.first + index % all.parts.count];
  }

  template <typename T>
  T* low(int index) const {
    return row_of<T>(args.low, tile.rows[index]) + first_low;
  }

  const LoraArgs& args;
  const LoraTile& tile;
  int first_low;
  const std::byte* slot = nullptr;
  LoraPart part;
};

template <typename Tag>
HWY_INLINE void store_sum_of_quads(Tag tag, hn::Vec<Tag> quads, float* to) {
  if constexpr (hn::MaxLanes(Tag{}) == 4) {
    hn::StoreU(quads, tag, to);
  } else {
    const hn::Half<Tag> half;
    store_sum_of_quads(half, LowerHalf(half, quads) + UpperHalf(half, quads), to);
  }
}

/// The sum of each of four vectors' lanes. It is the same in any of the four places.
template <typename Tag = hn::ScalableTag<float>>
HWY_INLINE void add_lanes(const hn::Vec<Tag>* sums, float* totals, Tag tag = {}) {
  if constexpr (hn::MaxLanes(Tag{}) == 1) {
    for (int i = 0; i < 4; ++i) totals[i] = hn::GetLane(sums[i]);
  } else {
    const auto fold = [&](auto a, auto b) LOCKSTEP_INLINE_LAMBDA {
      return InterleaveLower(tag, a, b) + InterleaveUpper(tag, a, b);
    };
    store_sum_of_quads(tag, fold(fold(sums[0], sums[2]), fold(sums[1], sums[3])), totals);
  }
}

/// Each sum runs along the inputs in its own lanes, which are added at the end of each unit.
template <typename Format, int kRows, int kRanks>
void shrink_block(const Job& job, int first_row, int first_rank) {
  using Stored = typename Format::Stored;
  constexpr int kSums = kRows * kRanks;
  const int width = job.args.in.width;
  const int64_t stride = round_up(width, kLoraInputStep);
  const Stored* a = reinterpret_cast<const Stored*>(job.slot + job.part.a) + first_rank * stride;
  const float* in[kRows];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows; ++i) in[i] = row_of<float>(job.args.in, job.tile.rows[first_row + i]);
  const bool in_units = job.args.unit > 0;
  const int unit = in_units ? job.args.unit : width;
  float latest[round_up(kSums, kLanes)] = {};
  double totals[round_up(kSums, kLanes)] = {};
  for (int start = 0; start < width; start += unit) {
    const int end = std::min(start + unit, width);
    const int whole = end - (end - start) % kLanes;
    Floats sums[kSums];
    const auto add = [&](int at, int count) LOCKSTEP_INLINE_LAMBDA {
      Floats inputs[kRows];
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRows; ++i) inputs[i] = load_some(in[i] + at, count);
      LOCKSTEP_UNROLL
      for (int rank = 0; rank < kRanks; ++rank) {
        const Floats weights = load_some<Format>(a + rank * stride + at, count);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kRows; ++i)
          sums[i * kRanks + rank] = hn::MulAdd(weights, inputs[i], sums[i * kRanks + rank]);
      }
    };
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = splat(0);
    // The short end comes first, since its calls would take the loop's sums out of the registers.
    if (HWY_UNLIKELY(whole < end)) add(whole, end - whole);
    for (int at = start; at < whole; at += kLanes) {
      prefetch_far(a + kRanks * (stride + at));  // The next ranks, at the pace of these.
      add(at, kLanes);
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kSums; i += 4) add_lanes(sums + i, latest + i);
    for (int i = 0; in_units && i < kSums; i += kLanes) add_on_grid(load(latest + i), totals + i);
  }
  for (int i = 0; i < kSums; ++i) {
    const int row = first_row + i / kRanks;
    const int rank = first_rank + i % kRanks;
    if (in_units) {
      job.low<double>(row)[rank] = totals[i];
    } else {
      job.low<float>(row)[rank] = latest[i];
    }
  }
}

/// For `kLoraRankStep` ranks.
template <typename Format>
void shrink_ranks(const Job& job, int rank) {
  const int count = job.tile.count;
  if (rank >= job.part.rank) {
    for (int row = 0; job.args.unit > 0 && row < count; ++row)
      std::fill_n(job.low<double>(row) + rank, kLoraRankStep, 0);
    return;
  }
  int row = 0;
  for (; row + 4 <= count; row += 4) {
    shrink_block<Format, 4, 2>(job, row, rank);
    shrink_block<Format, 4, 2>(job, row, rank + 2);
  }
  if (row + 2 <= count) shrink_block<Format, 2, 4>(job, row, rank);
  if (count % 2 == 1) shrink_block<Format, 1, 4>(job, count - 1, rank);
}

/// What a tile's rows start from, and where their outputs are.
struct TileRows {
  float low[kMostLoraRank][kLoraTileRows];
  void* out[kLoraTileRows];
};

HWY_NOINLINE void add_short_run(const float* sums, int count, bool in_units, void* out, int first) {
  for (int i = 0; i < count; ++i) {
    if (in_units) {
      static_cast<double*>(out)[first + i] += hn::GetLane(on_grid(splat(sums[i])));
    } else {
      static_cast<float*>(out)[first + i] += sums[i];
    }
  }
}

/// Each output is one chain over the ranks.
template <typename Format, int kRows, int kVectors>
void expand_block(const Job& job, const TileRows& rows, int first_row, int panel) {
  using Stored = typename Format::Stored;
  constexpr int kWidth = kVectors * kLanes;
  const int ranks = job.part.rank;
  const bool in_units = job.args.unit > 0;
  const Stored* b =
      reinterpret_cast<const Stored*>(job.slot + job.part.b) + int64_t{panel} * ranks * kLoraPanel;
  const int end = std::min((panel + 1) * kLoraPanel, job.part.outputs.count);
  for (int first = panel * kLoraPanel; first < end; first += kWidth, b += kWidth) {
    Floats sums[kRows * kVectors];
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = splat(0);
    for (int rank = 0; rank < ranks; ++rank) {
      const Stored* from = b + rank * kLoraPanel;
      prefetch_far(from + kAheadElements);
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats weights = Format::load(from + vector * kLanes);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kRows; ++i) {
          Floats& sum = sums[i * kVectors + vector];
          sum = hn::MulAdd(weights, splat(rows.low[rank][first_row + i]), sum);
        }
      }
    }
    const auto for_each_sum = [&](const auto& use) LOCKSTEP_INLINE_LAMBDA {
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) use(sums[i], i / kVectors, i % kVectors * kLanes);
    };
    void* const* out = rows.out + first_row;
    if (HWY_UNLIKELY(first + kWidth > end)) {
      float spilt[kRows][kWidth];
      for_each_sum([&](Floats sum, int row, int at)
                       LOCKSTEP_INLINE_LAMBDA { store(sum, spilt[row] + at); });
      for (int row = 0; row < kRows; ++row)
        add_short_run(spilt[row], end - first, in_units, out[row], first);
    } else if (in_units) {
      for_each_sum([&](Floats sum, int row, int at) LOCKSTEP_INLINE_LAMBDA {
        add_on_grid(sum, static_cast<double*>(out[row]) + first + at);
      });
    } else {
      for_each_sum([&](Floats sum, int row, int at) LOCKSTEP_INLINE_LAMBDA {
        float* to = static_cast<float*>(out[row]) + first + at;
        store(load(to) + sum, to);
      });
    }
  }
}

template <typename Format>
void expand_panels(const Job& job, int first) {
  const int end = std::min(first + kTaskPanels, ceil_div(job.part.outputs.count, kLoraPanel));
  if (job.part.rank == 0 || first >= end) return;
  const int count = job.tile.count;
  const Rows& out = job.args.out;
  TileRows rows;
  for (int row = 0; row < count; ++row) {
    const int64_t start = job.tile.rows[row] * out.stride + job.part.outputs.first;
    rows.out[row] = static_cast<std::byte*>(out.data) + start * size_of(out.dtype);
    for (int rank = 0; rank < job.part.rank; ++rank) {
      rows.low[rank][row] =
          job.part.scale * (job.args.unit > 0 ? static_cast<float>(job.low<double>(row)[rank])
                                              : job.low<float>(row)[rank]);
    }
  }
  for (int panel = first; panel < end; ++panel) {
    int row = 0;
    for (; row + 4 <= count; row += 4) expand_block<Format, 4, 2>(job, rows, row, panel);
    if (row + 2 <= count) expand_block<Format, 2, 4>(job, rows, row, panel);
    if (count % 2 == 1) expand_block<Format, 1, 4>(job, rows, count - 1, panel);
  }
}

class CpuLoraKernels final : public LoraKernels {
 public:
  explicit CpuLoraKernels(Context& context) : context_(context) {}

  void shrink(const LoraArgs& args) override {
    const auto work = args.weight_type == DType::bfloat16  ? shrink_ranks<BFloat16>
                      : args.weight_type == DType::float16 ? shrink_ranks<Float16>
                                                           : shrink_ranks<Float32>;
    const int each = args.max_rank / kLoraRankStep;
    for_each_row(context_.pool, args.tile_count * args.parts.count * each, args.in.width,
                 [&](int task) { work(Job(args, task / each), task % each * kLoraRankStep); });
  }

  void expand(const LoraArgs& args) override {
    const auto work = args.weight_type == DType::bfloat16  ? expand_panels<BFloat16>
                      : args.weight_type == DType::float16 ? expand_panels<Float16>
                                                           : expand_panels<Float32>;
    const int each = ceil_div(args.widest, kTaskPanels * kLoraPanel);
    for_each_row(context_.pool, args.tile_count * args.parts.count * each,
                 int64_t{kTaskPanels} * kLoraPanel * kLoraRankStep,
                 [&](int task) { work(Job(args, task / each), task % each * kTaskPanels); });
  }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<LoraKernels> make_lora_kernels(Context& context) {
  return std::make_unique<CpuLoraKernels>(context);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
