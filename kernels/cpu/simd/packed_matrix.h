#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "core/arithmetic.h"
#include "core/range.h"
#include "kernels/cpu/kernel_table.h"
#include "kernels/cpu/simd/operands.h"
#include "kernels/cpu/simd/weight_blocks.h"
#include "kernels/layer_args.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

/// Weights as [panels, blocks]. What the last panel and the last block have beyond the matrix is
/// a copy of its edge.
struct PackedMatrix final : Matrix {
  std::shared_ptr<std::byte> data;
  DType dtype = DType::float32;
  int outputs = 0;
  int inputs = 0;

  // See `CodedBlocks`.
  bool coded = false;
  int exponent_offset = 0;
  std::vector<Escape> escapes;
  std::vector<size_t> first_escapes;  ///< For each panel, and for the end.

  // A view of some panels finds its escapes here.
  const PackedMatrix* whole = this;
  int first_panel = 0;

  /// Becomes a view of some outputs, which start a panel, of a matrix that outlives this.
  void view(const PackedMatrix& other, Range kept) {
    whole = &other;
    first_panel = kept.first / kPanelWidth;
    data = {std::shared_ptr<void>(), other.panel(first_panel)};
    dtype = other.dtype;
    outputs = kept.count;
    inputs = other.inputs;
    coded = other.coded;
    exponent_offset = other.exponent_offset;
  }

  int panels() const { return ceil_div(outputs, kPanelWidth); }
  int blocks() const { return ceil_div(inputs, kBlockSteps); }
  size_t block_bytes() const {
    return coded ? 3 * kVectorBytes : size_of(dtype) * kBlockSteps * kPanelWidth;
  }
  /// How many times smaller the coded weights are than the true ones.
  float shrinkage() const { return std::bit_cast<float>((127 + exponent_offset) << 23); }
  size_t panel_bytes() const { return blocks() * block_bytes(); }
  std::byte* panel(int index) const { return data.get() + index * panel_bytes(); }
  const Escape* escapes_of(int panel) const {
    return coded ? whole->escapes.data() + whole->first_escapes[first_panel + panel] : nullptr;
  }

  void prefetch_escapes(int panel) const {
    if (!coded || panel >= panels()) return;
    std::for_each(escapes_of(panel), escapes_of(panel + 1), [](const Escape& escape) {
      for (size_t at = 0; at < sizeof(escape); at += kCacheLine) prefetch(escape.bytes + at);
    });
  }
};

/// Calls `visit` with the `std::type_identity` of a matrix's kind of block.
template <typename Visitor>
HWY_INLINE auto with_blocks(const PackedMatrix& matrix, const Visitor& visit) {
  using std::type_identity;
  if (matrix.coded) return visit(type_identity<CodedBlocks>());
  if (matrix.dtype == DType::bfloat16) return visit(type_identity<PlainBlocks<BFloat16>>());
  if (matrix.dtype == DType::float16) return visit(type_identity<PlainBlocks<Float16>>());
  return visit(type_identity<PlainBlocks<Float32>>());
}

/// Whether a matmul rounds its inputs to bfloat16. The answer is the same for every share of it.
inline bool multiplies_pairs(const Context& context, const MatmulArgs& args) {
  return context.rounds_matmul_inputs && args.unit % 2 == 0 &&
         static_cast<const PackedMatrix&>(*args.weight).dtype == DType::bfloat16;
}

/// Calls `visit(step, low, high, shrunk)` for a block's steps, counted in words of `Math`.
template <typename Math, typename Blocks, typename Visitor>
HWY_INLINE void read_words(const std::byte* block, const Escape* escapes, const Visitor& visit) {
  if constexpr (Math::kPerWord == 1) {
    Blocks::read(block, escapes, visit);
  } else {
    Floats even[2] = {};
    Blocks::read(block, escapes,
                 [&](int step, Floats low, Floats high, bool shrunk) LOCKSTEP_INLINE_LAMBDA {
                   if (step % 2 == 1) {
                     visit(step / 2, pair_up(even[0], low), pair_up(even[1], high), shrunk);
                   }
                   even[0] = low;
                   even[1] = high;
                 });
  }
}

/// Calls `visit(step, low, high)` for those words, with shrunk weights at their full size.
template <typename Math, typename Blocks, typename Visitor>
HWY_INLINE void read_enlarged(const std::byte* block, const Escape* escapes, Floats shrinkage,
                              const Visitor& visit) {
  read_words<Math, Blocks>(
      block, escapes, [&](int step, Floats low, Floats high, bool shrunk) LOCKSTEP_INLINE_LAMBDA {
        visit(step, shrunk ? Math::enlarge(low, shrinkage) : low,
              shrunk ? Math::enlarge(high, shrinkage) : high);
      });
}

/// Writes some of a panel's blocks as words of `Math`, in [steps, kPanelWidth].
template <typename Math>
void stage_blocks(const PackedMatrix& matrix, int panel, Range blocks, float* to) {
  with_blocks(matrix, [&]<typename Blocks>(std::type_identity<Blocks>) {
    const Floats shrinkage = splat(matrix.shrinkage());
    const Escape* escapes = matrix.escapes_of(panel);
    const std::byte* block = matrix.panel(panel) + blocks.first * Blocks::kBytes;
    float* staged = to;
    for (int left = blocks.count; left > 0; --left) {
      read_enlarged<Math, Blocks>(block, escapes, shrinkage,
                                  [=](int step, Floats low, Floats high) LOCKSTEP_INLINE_LAMBDA {
                                    float* line = staged + step * kPanelWidth;
                                    store(low, line);
                                    store(high, line + kLanes);
                                  });
      block += Blocks::kBytes;
      staged += kBlockSteps / Math::kPerWord * kPanelWidth;
    }
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
