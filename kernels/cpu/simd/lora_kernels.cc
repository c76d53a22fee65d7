#include "kernels/lora_kernels.h"

#include "core/arithmetic.h"
#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

constexpr int kTaskPanels = 8;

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

/// Each sum runs along the inputs in its own lanes, which are added at the end of each unit.
template <typename Format, int kRows, int kRanks>
void shrink_block(const Job& job, int first_row, int first_rank) {
  using Stored = typename Format::Stored;
  const int width = job.args.in.width;
  const int64_t stride = round_up(width, kLoraInputStep);
  const Stored* a = reinterpret_cast<const Stored*>(job.slot + job.part.a) + first_rank * stride;
  const float* in[kRows];
  for (int i = 0; i < kRows; ++i) in[i] = row_of<float>(job.args.in, job.tile.rows[first_row + i]);
  const int unit = job.args.unit > 0 ? job.args.unit : width;
  for (int start = 0; start < width; start += unit) {
    const int end = std::min(start + unit, width);
    Floats sums[kRows * kRanks];
    for (Floats& sum : sums) sum = splat(0);
    const auto add = [&](int at, int count) LOCKSTEP_INLINE_LAMBDA {
      LOCKSTEP_UNROLL
      for (int rank = 0; rank < kRanks; ++rank) {
        const Floats weights = load_some<Format>(a + rank * stride + at, count);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kRows; ++i) {
          add_product(weights, load_some(in[i] + at, count), sums[i * kRanks + rank]);
        }
      }
    };
    int at = start;
    for (; at + kLanes <= end; at += kLanes) {
      prefetch_far(a + kRanks * (stride + at));  // The next ranks, at the pace of these.
      add(at, kLanes);
    }
    if (at < end) add(at, end - at);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRows * kRanks; ++i) {
      const Floats total = hn::SumOfLanes(kFloats, sums[i]);
      const int row = first_row + i / kRanks;
      const int rank = first_rank + i % kRanks;
      if (job.args.unit > 0) {
        job.low<double>(row)[rank] += hn::GetLane(on_grid(total));
      } else {
        job.low<float>(row)[rank] = hn::GetLane(total);
      }
    }
  }
}

/// For `kLoraRankStep` ranks.
template <typename Format>
void shrink_ranks(const Job& job, int rank) {
  const int count = job.tile.count;
  for (int row = 0; job.args.unit > 0 && row < count; ++row)
    std::fill_n(job.low<double>(row) + rank, kLoraRankStep, 0);
  if (rank >= job.part.rank) return;
  int row = 0;
  for (; row + 4 <= count; row += 4) {
    shrink_block<Format, 4, 2>(job, row, rank);
    shrink_block<Format, 4, 2>(job, row, rank + 2);
  }
  if (row + 2 <= count) shrink_block<Format, 2, 4>(job, row, rank);
  if (count % 2 == 1) shrink_block<Format, 1, 4>(job, count - 1, rank);
}

HWY_INLINE void add_to_row(const LoraArgs& args, int row, int column, int count, Floats sums) {
  if (args.unit == 0) {
    float* out = row_of<float>(args.out, row) + column;
    return store_some(load_some(out, count) + sums, out, count);
  }
  double* out = row_of<double>(args.out, row) + column;
  if (count >= kLanes) return add_on_grid(sums, out);
  float rounded[kLanes];
  store(on_grid(sums), rounded);
  for (int i = 0; i < count; ++i) out[i] += rounded[i];
}

using ScaledLow = float[kLoraTileRows][kMostLoraRank];

/// Each output is one chain over the ranks.
template <typename Format, int kRows, int kVectors>
void expand_block(const Job& job, const ScaledLow& low, int first_row, int panel) {
  using Stored = typename Format::Stored;
  const int ranks = job.part.rank;
  const Range outputs = job.part.outputs;
  const int64_t panel_size = int64_t{ranks} * kLoraPanel;
  const Stored* b = reinterpret_cast<const Stored*>(job.slot + job.part.b) + panel * panel_size;
  const int first = panel * kLoraPanel;
  for (int at = 0; at < kLoraPanel && first + at < outputs.count; at += kVectors * kLanes) {
    Floats sums[kRows * kVectors];
    for (Floats& sum : sums) sum = splat(0);
    for (int rank = 0; rank < ranks; ++rank) {
      const Stored* from = b + rank * kLoraPanel + at;
      prefetch_far(from + 2 * panel_size);
      LOCKSTEP_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats weights = Format::load(from + vector * kLanes);
        LOCKSTEP_UNROLL
        for (int i = 0; i < kRows; ++i)
          add_product(weights, splat(low[first_row + i][rank]), sums[i * kVectors + vector]);
      }
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int column = first + at + i % kVectors * kLanes;
      if (column >= outputs.count) continue;
      add_to_row(job.args, job.tile.rows[first_row + i / kVectors], outputs.first + column,
                 outputs.count - column, sums[i]);
    }
  }
}

template <typename Format>
void expand_panels(const Job& job, int first) {
  const int end = std::min(first + kTaskPanels, ceil_div(job.part.outputs.count, kLoraPanel));
  if (job.part.rank == 0 || first >= end) return;
  const int count = job.tile.count;
  ScaledLow low;
  for (int row = 0; row < count; ++row) {
    for (int rank = 0; rank < job.part.rank; ++rank) {
      low[row][rank] =
          job.part.scale * (job.args.unit > 0 ? static_cast<float>(job.low<double>(row)[rank])
                                              : job.low<float>(row)[rank]);
    }
  }
  for (int panel = first; panel < end; ++panel) {
    int row = 0;
    for (; row + 4 <= count; row += 4) expand_block<Format, 4, 2>(job, low, row, panel);
    if (row + 2 <= count) expand_block<Format, 2, 4>(job, low, row, panel);
    if (count % 2 == 1) expand_block<Format, 1, 4>(job, low, count - 1, panel);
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
