// Quantised weights that multiply float32 activations. The chains are those of matmul_tile.h, and
// so the bits are those of the same weights held as float32.

#include "kernels/cpu/simd/dequantize.h"

#include <optional>
#include <utility>

#include "kernels/cpu/panel_queue.h"
#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/quantized/packer.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

using quantized::BlockCursor;
using quantized::Layout;
using quantized::Weights;

constexpr int kMostStreamedRows = kRegisters / 4;
constexpr size_t kPrefetchBytes = 3072;
constexpr int kPackingTasksPerThread = 4;

template <Quantization kCodes>
void stage(const Weights& weights, int output, Range inputs, float* to) {
  const Layout layout = weights.layout;
  const std::byte* panel = weights.panel(output / kPanel);
  int block = layout.block_of(inputs.first);
  for (BlockCursor at(layout, block); block < layout.blocks; at.advance(layout), ++block) {
    const int first = layout.is_full() ? block * kGroup : layout.span_of(block).first;
    if (first >= inputs.end()) break;
    float* staged = to + (first - inputs.first) * 2 * kLanes;
    for_each_weight<kCodes, 2>(layout, {panel, at}, output % kPanel,
                               [=](int input, int v, Floats values) LOCKSTEP_INLINE_LAMBDA {
                                 store(values, staged + (2 * input + v) * kLanes);
                               });
  }
}

/// Of FP8. `sums` are [rows, kPanel].
template <int kRows>
HWY_INLINE void add_block(const Layout& layout, const QuantizedBlock& block, const float* in,
                          int64_t stride, float* sums) {
  // Each sum waits for its last step, so one row takes more of them.
  constexpr int kVectors = std::min(kRows == 1 ? 4 : 2, kPanelVectors);
#pragma GCC unroll 1
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Floats held[kRows][kVectors];
    const auto place = [&](int i) {
      return i / kVectors * kPanel + column + i % kVectors * kLanes;
    };
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      held[i / kVectors][i % kVectors] = load(sums + place(i));
    for_each_weight<Quantization::fp8, kVectors>(
        layout, block, column, [&](int input, int v, Floats values) LOCKSTEP_INLINE_LAMBDA {
          if (v == 0 && input % (kCacheLine / kPanel) == 0)
            prefetch(block.codes + kPrefetchBytes + input * kPanel);
          LOCKSTEP_UNROLL
          for (int row = 0; row < kRows; ++row)
            add_product(splat(in[row * stride + input]), values, held[row][v]);
        });
    LOCKSTEP_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      store(held[i / kVectors][i % kVectors], sums + place(i));
  }
}

template <int kRows>
void stream_panel(const MatmulArgs& args, int index) {
  const auto& weights = static_cast<const Weights&>(*args.weight);
  const Layout layout = weights.layout;
  const std::byte* panel = weights.panel(index);
  alignas(kCacheLine) float sums[kRows * kPanel] = {};
  alignas(kCacheLine) double totals[kRows * kPanel] = {};
  BlockCursor at(layout);
  for (int block = 0, unit_end = layout.unit_blocks; block < layout.blocks; at.advance(layout)) {
    prefetch(panel + at.header + kPrefetchBytes);
    prefetch(panel + at.header + kPrefetchBytes + kCacheLine);
    add_block<kRows>(layout, {panel, at}, row_of<float>(args.in, 0) + block * kGroup,
                     args.in.stride, sums);
    ++block;
    if ((block < unit_end && block < layout.blocks) || args.unit == 0) continue;
    unit_end += layout.unit_blocks;
    move_to_grid(sums, kRows * kPanel, totals);
  }
  const auto columns =
      Range::between(index * kPanel, std::min((index + 1) * kPanel, layout.outputs));
  for (int row = 0; row < kRows; ++row) {
    args.unit > 0 ? write_line(args, row, columns, totals + row * kPanel)
                  : write_line(args, row, columns, sums + row * kPanel);
  }
}

constexpr auto kStreams = []<int... kRow>(std::integer_sequence<int, kRow...>) {
  return std::array{stream_panel<kRow + 1>...};
}(std::make_integer_sequence<int, kMostStreamedRows>());

}  // namespace

std::unique_ptr<Matrix> pack_quantized(Context& context, const MatrixSource& source, DType type) {
  auto weights = std::make_unique<Weights>(source);
  const Layout& layout = weights->layout;
  weights->takes_integers = layout.form.codes != Quantization::fp8 &&
                            (!layout.form.is_stored() || type != DType::float32);
  if (layout.bytes() == 0) return weights;
  weights->data = context.weights.take(layout.bytes());
  context.weights.fault_in(context.pool);
  const int tasks = std::min(layout.panels, kPackingTasksPerThread * context.pool.size());
  context.pool.run(tasks, [&](int task, int /*thread*/) {
    const Range panels = share_of(layout.panels, task, tasks);
    quantized::pack_panels(source, type, panels.first, panels.count, weights->panel(panels.first));
  });
  return weights;
}

void stage_quantized(const Weights& weights, int output, Range inputs, float* to) {
  using enum Quantization;
  const Quantization codes = weights.layout.form.codes;
  (codes == fp8    ? stage<fp8>
   : codes == fp4  ? stage<fp4>
   : codes == int8 ? stage<int8>
                   : stage<int4>)(weights, output, inputs, to);
}

bool try_dequantizing_matmul(Context& context, const MatmulArgs& args) {
  const Layout& layout = static_cast<const Weights&>(*args.weight).layout;
  const int rows = args.in.count;
  if (rows > kMostStreamedRows || !layout.is_full() || layout.form.codes != Quantization::fp8)
    return false;
  const auto stream = kStreams[rows - 1];
  const int64_t least = ceil_div(kLeastThreadProducts, int64_t{rows} * layout.inputs * kPanel);
  PanelQueue queue({1, layout.panels, least}, context.pool.size());
  context.pool.run(queue.threads(), [&](int /*task*/, int /*thread*/) {
    while (const std::optional<Claim> claim = queue.claim()) {
      for (int i = claim->panels.first; i < claim->panels.end(); ++i) stream(args, i);
    }
  });
  return true;
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
