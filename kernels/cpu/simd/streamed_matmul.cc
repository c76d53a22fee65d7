// A matmul of few rows, which waits for memory. Each weight goes from there into a register and is
// used at once. The chains are those of matmul_tile.h, and so are the bits.

#include <atomic>
#include <bit>
#include <utility>

#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/packed_matrix.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// Rows times panels. The other half of the registers go to decoding.
constexpr int kMostLines = kRegisters / 4;
constexpr int kMostStreams = kRegisters / 8;
/// How far ahead a thread reads, over all its streams.
constexpr size_t kPrefetchBytes = 3072;

/// Evenly spaced panels, which are read side by side.
struct Strip {
  int first = 0;
  int spacing = 0;
};

/// `lines` are [panels, rows, kPanelWidth].
template <typename Sum>
HWY_NOINLINE void write_lines(const MatmulArgs& args, Strip strip, int panels, Sum* lines) {
  const int outputs = static_cast<const PackedMatrix&>(*args.weight).outputs;
  for (int i = 0; i < panels; ++i) {
    const int first = (strip.first + i * strip.spacing) * kPanelWidth;
    for (int row = 0; row < args.in.count; ++row, lines += kPanelWidth) {
      write_line(args, row, Range::between(first, std::min(first + kPanelWidth, outputs)), lines);
    }
  }
}

/// The inputs as words, with rows that are as far apart as the inputs' own.
struct InputWords {
  const float* plain = nullptr;
  const float* enlarged = nullptr;  ///< For shrunk weights.
};

template <typename Math, typename Blocks, int kRows, int kPanels>
void multiply_strip(const MatmulArgs& args, InputWords inputs, Strip strip) {
  constexpr int kSteps = kBlockSteps / Math::kPerWord;
  constexpr int kVectors = kPanels * kRows * 2;
  const auto& matrix = static_cast<const PackedMatrix&>(*args.weight);
  const size_t pitch = strip.spacing * matrix.panel_bytes();
  const int64_t stride = args.in.stride;
  const Escape* escapes[kPanels];
  for (int i = 0; i < kPanels; ++i) {
    escapes[i] = matrix.escapes_of(strip.first + i * strip.spacing);
    matrix.prefetch_escapes(strip.first + i * strip.spacing + 1);
  }
  alignas(kCacheLine) double totals[kVectors * kLanes];
  if (args.unit > 0) std::fill_n(totals, kVectors * kLanes, 0.0);

  const std::byte* block = matrix.panel(strip.first);
  const size_t ahead = kPrefetchBytes / kPanels;
  const float* in = inputs.plain;
  const float* enlarged = inputs.enlarged;
  const float* const last = in + matrix.inputs / Math::kPerWord;
  const int unit = args.unit / Math::kPerWord;
  while (in != last) {
    Floats sums[kVectors];
    LOCKSTEP_UNROLL
    for (Floats& sum : sums) sum = splat(0);
    const float* const end = unit > 0 && unit < last - in ? in + unit : last;
    for (; in != end; in += kSteps, enlarged += kSteps, block += Blocks::kBytes) {
      // One row's inputs can stay in registers from panel to panel.
      Floats held[kSteps];
      LOCKSTEP_UNROLL
      for (int step = 0; step < kSteps; ++step) held[step] = splat(enlarged[step]);
      LOCKSTEP_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        LOCKSTEP_UNROLL
        for (size_t line = 0; line < Blocks::kBytes; line += kCacheLine) {
          prefetch(block + panel * pitch + ahead + line);
        }
        const auto add = [&](int step, Floats low, Floats high,
                             bool shrunk) LOCKSTEP_INLINE_LAMBDA {
          const bool escaped = !shrunk && std::is_same_v<Blocks, CodedBlocks> && kLanes > 1;
          const float* values = escaped ? in : enlarged;
          if (kRows > 1 && kPanels > 1) forget_origin_anew(values);
          LOCKSTEP_UNROLL
          for (int row = 0; row < kRows; ++row) {
            const Floats value =
                kRows == 1 && !escaped ? held[step] : splat(values[row * stride + step]);
            Math::multiply_add(value, low, sums[(panel * kRows + row) * 2]);
            Math::multiply_add(value, high, sums[(panel * kRows + row) * 2 + 1]);
          }
        };
        read_words<Math, Blocks>(block + panel * pitch, escapes[panel], add);
      }
    }
    if (args.unit == 0) {
      alignas(kCacheLine) float lines[kVectors * kLanes];
      LOCKSTEP_UNROLL
      for (int i = 0; i < kVectors; ++i) store(sums[i], lines + i * kLanes);
      return write_lines(args, strip, kPanels, lines);
    }
    LOCKSTEP_UNROLL
    for (int i = 0; i < kVectors; ++i) add_on_grid(sums[i], totals + i * kLanes);
  }
  write_lines(args, strip, kPanels, totals);
}

using StripKernel = void (*)(const MatmulArgs&, InputWords, Strip);
/// For strips of 1, 2 and 4 panels, as far as the registers go.
using StripKernels = std::array<StripKernel, 3>;

constexpr int streams_for(int rows) {
  return std::min<int>(kMostStreams, std::bit_floor(static_cast<unsigned>(kMostLines / rows)));
}

template <typename Math, typename Blocks>
constexpr auto kStripKernels = []<int... kRow>(std::integer_sequence<int, kRow...>) {
  return std::array{
      StripKernels{multiply_strip<Math, Blocks, kRow + 1, 1>,
                   multiply_strip<Math, Blocks, kRow + 1, std::min(2, streams_for(kRow + 1))>,
                   multiply_strip<Math, Blocks, kRow + 1, streams_for(kRow + 1)>}...};
}(std::make_integer_sequence<int, kMostLines>());

/// One thread's panels, as a few long runs that it reads side by side, and then the odd ones. A
/// thread that has finished its own share joins in.
class alignas(2 * kCacheLine) Share {
 public:
  Share(Range panels, int streams)
      : panels_(panels), streams_(streams), run_(panels.count / streams) {}

  void work(const MatmulArgs& args, InputWords inputs, const StripKernels& kernels) {
    const int odd = panels_.count % streams_;
    const int strips = run_ + std::popcount(static_cast<unsigned>(odd));
    while (next_.load(std::memory_order_relaxed) < strips) {
      const int strip = next_.fetch_add(1, std::memory_order_relaxed);
      if (strip < run_) {
        kernels[streams_ / 2](args, inputs, {panels_.first + strip, run_});
      } else if (strip == run_ && odd >= 2) {
        kernels[1](args, inputs, {panels_.end() - odd, 1});
      } else if (strip < strips) {
        kernels[0](args, inputs, {panels_.end() - 1, 1});
      }
    }
  }

 private:
  std::atomic<int> next_ = 0;
  Range panels_;
  int streams_;
  int run_;
};

/// Writes the inputs as words times a power of two, and pairs also as they are. Unless one
/// overflows, which gives false, their products with weights that were divided by it are exactly
/// the true ones.
template <typename Math>
bool prepare(const Rows& in, int count, float factor, float* plain, float* enlarged) {
  const int words = count / Math::kPerWord;
  auto overflows = hn::FirstN(kFloats, 0);
  for (int row = 0; row < in.count; ++row, plain += in.stride, enlarged += in.stride) {
    const float* from = row_of<float>(in, row);
    for (int i = 0; i < words; i += kLanes, from += kLanes * Math::kPerWord) {
      const int left = (words - i) * Math::kPerWord;
      Floats values = load_some(from, left);
      Floats largest = hn::Abs(values);
      if constexpr (Math::kPerWord == 2) {
        const Floats more = left > kLanes ? load_some(from + kLanes, left - kLanes) : splat(0);
        // NaN would not come through `enlarge`, and rounding may add a little.
        largest = (largest + hn::Abs(more)) * splat(2);
        overflows = hn::Or(overflows, hn::IsNaN(largest));
        values = Math::narrow(values, more);
      }
      overflows = hn::Or(overflows, largest * splat(factor) == splat(kInfinity));
      if (Math::kPerWord == 2) store_some(values, plain + i, words - i);
      store_some(Math::enlarge(values, splat(factor)), enlarged + i, words - i);
    }
  }
  return hn::AllFalse(kFloats, overflows);
}

const StripKernels& kernels_for(const PackedMatrix& matrix, int rows, bool in_pairs) {
  if (in_pairs && matrix.coded) return kStripKernels<PairMath, CodedBlocks>[rows - 1];
  if (in_pairs) return kStripKernels<PairMath, PlainBlocks<BFloat16>>[rows - 1];
  return *with_blocks(matrix, [&]<typename Blocks>(std::type_identity<Blocks>) {
    return &kStripKernels<FloatMath, Blocks>[rows - 1];
  });
}

}  // namespace

bool try_streamed_matmul(Context& context, const MatmulArgs& args) {
  const auto& matrix = static_cast<const PackedMatrix&>(*args.weight);
  const int rows = args.in.count;
  if (rows > kMostLines || matrix.inputs % kBlockSteps != 0 || args.unit % kBlockSteps != 0) {
    return false;
  }
  const bool in_pairs = multiplies_pairs(context, args);
  const StripKernels& kernels = kernels_for(matrix, rows, in_pairs);
  const int64_t products = int64_t{rows} * matrix.inputs * matrix.outputs;
  const auto threads = static_cast<int>(std::min<int64_t>(
      {ceil_div(products, kLeastThreadProducts), matrix.panels(), context.pool.size()}));
  const size_t input_room =
      ceil_div(((rows - 1) * args.in.stride + matrix.inputs) * sizeof(float), sizeof(Share));
  auto* shares = context.workspace.reserve<Share>(threads + 2 * input_room);
  InputWords inputs{row_of<float>(args.in, 0), row_of<float>(args.in, 0)};
  if (matrix.coded || in_pairs) {
    auto* plain = reinterpret_cast<float*>(shares + threads);
    auto* enlarged = reinterpret_cast<float*>(shares + threads + input_room);
    const auto write = in_pairs ? prepare<PairMath> : prepare<FloatMath>;
    if (!write(args.in, matrix.inputs, matrix.shrinkage(), plain, enlarged)) return false;
    inputs = {in_pairs ? plain : inputs.plain, enlarged};
  }
  const int streams = context.reading.one_stream ? 1 : streams_for(rows);
  for (int i = 0; i < threads; ++i) {
    std::construct_at(shares + i, share_of(matrix.panels(), i, threads), streams);
  }
  context.pool.run(threads, [&args, &kernels, shares, threads, inputs](int task, int /*thread*/) {
    for (int i = 0; i < std::min(threads, 1 + kHelpedShares); ++i) {
      shares[(task + i) % threads].work(args, inputs, kernels);
    }
  });
  return true;
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
