#include "kernels/cuda/quantized/quantized_matmul.h"

#include <algorithm>

#include "core/dtype.h"
#include "kernels/cuda/alignment.h"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/quantized/fp8_rows.h"
#include "kernels/cuda/quantized/operations.h"

namespace lockstep::cuda {
namespace {

/// On an H100 this is 264 MiB, which holds any of an 8B model's layers unpacked. What is larger
/// goes through in pieces.
constexpr size_t kScratchPerMultiprocessor = 2 << 20;
/// The scratch memory has room for so many rows of FP8, if it may be that large.
constexpr size_t kMostFp8Rows = 8192;
/// Scales by group need a multiple of 4 rows, and NVIDIA's Transformer Engine asks for 8.
constexpr int kFp8RowRun = 8;
/// With this factor, a sum of unscaled FP8 products fits in float16.
constexpr float kBareFactor = 0x1p-18F;

const quantized::Weights& weights_in(const MatmulArgs& args) {
  return static_cast<const quantized::Weights&>(*args.weight);
}

size_t fp8_row_bytes(const quantized::Layout& layout) {
  return layout.inputs + sizeof(float) * Fp8Rows{layout}.groups();
}

Rows part_of(Rows rows, Range kept, Range columns) {
  rows.data = static_cast<std::byte*>(rows.data) +
              (kept.first * rows.stride + columns.first) * size_of(rows.dtype);
  rows.count = kept.count;
  rows.width = columns.count;
  return rows;
}

MatmulArgs for_rows(MatmulArgs args, Range kept) {
  args.in = part_of(args.in, kept, {0, args.in.width});
  args.out = part_of(args.out, kept, {0, args.out.width});
  return args;
}

}  // namespace

std::unique_ptr<Matrix> QuantizedMatmul::pack(const MatrixSource& source, MatrixLoader& loader) {
  const bool in_rows =
      fits_fp8_rows(source) &&
      library_.has_fp8(source.form.group == kFp8Block ? Fp8Scales::by_group : Fp8Scales::none);
  const quantized::Layout layout(source);
  const size_t unpacked = sizeof(uint16_t) * layout.panels * quantized::kPanel * layout.inputs;
  const size_t bytes =
      std::min(std::max(unpacked, in_rows ? kMostFp8Rows * fp8_row_bytes(layout) : 0),
               kScratchPerMultiprocessor * queue_.multiprocessors());
  if (bytes > scratch_bytes_) {
    scratch_.reset();
    scratch_bytes_ = 0;
    scratch_ = allocate_device(queue_.device(), bytes);
    scratch_bytes_ = bytes;
  }
  if (in_rows) return load_fp8_rows(source, loader);
  return loader.load(source);
}

void QuantizedMatmul::run(const MatmulArgs& args, const Choices& choices) {
  if (args.out.count == 0 || args.out.width == 0) return;
  choices.run(Operation::quantized_product, args.out.count, [&](Implementation which) {
    if (which == Implementation::cublaslt_fp8) return multiply_fp8(args, choices);
    if (which == Implementation::cublaslt) return multiply_unpacked(args);
    which == Implementation::own ? matmul_quantized(args, queue_) : multiply_plainly(args);
    return true;
  });
}

void QuantizedMatmul::multiply_plainly(const MatmulArgs& args) {
  const quantized::Weights& weights = weights_in(args);
  with_bias_and_cap(args, queue_, [&](bool adds) {
    plain_product(args.in, weights.layout, weights.data.get(), args.out, adds, queue_);
  });
}

bool QuantizedMatmul::multiply_unpacked(const MatmulArgs& args) {
  const quantized::Weights& weights = weights_in(args);
  const int inputs = args.in.width;
  if (inputs == 0 || !has_wide_spans(weights.layout)) return false;
  const auto most_panels =
      static_cast<int>(scratch_bytes_ / (sizeof(uint16_t) * quantized::kPanel * inputs));
  if (most_panels == 0) return false;
  // Equal pieces, each a whole number of the library's largest tiles if there is room.
  const int pieces = ceil_div(weights.layout.panels, most_panels);
  const int piece = std::min(round_up(ceil_div(weights.layout.panels, pieces), 8), most_panels) *
                    quantized::kPanel;
  const auto out_from = [&](int first) {
    return part_of(args.out, {0, args.out.count}, {first, std::min(piece, args.out.width - first)});
  };
  if (!library_.offers({args.in, scratch_.get(), out_from(0)})) return false;
  with_bias_and_cap(args, queue_, [&](bool adds) {
    for (int first = 0; first < args.out.width; first += piece) {
      const Rows out = out_from(first);
      unpack_rows(weights, first, {scratch_.get(), args.in.dtype, out.width, inputs, inputs},
                  queue_);
      library_.multiply(args.in, scratch_.get(), out, adds);
    }
  });
  return true;
}

bool QuantizedMatmul::multiply_fp8(const MatmulArgs& args, const Choices& choices) {
  const quantized::Weights& weights = weights_in(args);
  const quantized::Layout& layout = weights.layout;
  const auto aligned = [](const Rows& rows) {
    return is_aligned(16, rows.data, rows.dtype, {rows.stride});
  };
  if (layout.fp8_rows == 0 || !aligned(args.in) || !aligned(args.out)) return false;
  const Fp8Rows stored{layout};
  const bool grouped = stored.has_groups();
  const int room = static_cast<int>(scratch_bytes_ / fp8_row_bytes(layout));
  const int run = grouped ? kFp8RowRun : 1;
  const int count = std::min(args.in.count, room) / run * run;
  if (count == 0) return false;

  const MatmulArgs head = for_rows(args, {0, count});
  auto* in_scales = reinterpret_cast<float*>(&scratch_[static_cast<size_t>(count) * layout.inputs]);
  const bool by_block = layout.fp8_rows == kFp8Block;
  LibraryProduct product{
      .in = {scratch_.get(), DType::fp8_e4m3, count, layout.inputs, layout.inputs},
      .weights = weights.data.get(),
      .out = head.out,
      .scales = by_block  ? Fp8Scales::by_block
                : grouped ? Fp8Scales::by_group
                          : Fp8Scales::by_row,
      .in_scales = in_scales,
      .weight_scales = reinterpret_cast<const float*>(
          weights.data.get() + (by_block ? stored.block_scales_at() : stored.scale_at(0, 0)))};
  if (library_.offers(product)) {
    round_to_fp8(head.in, grouped, product.in, in_scales, queue_);
    with_bias_and_cap(head, queue_, [&](bool adds) { library_.multiply(product, 1, adds); });
  } else {
    // Where the library has no scales by row, they come after it.
    const LibraryProduct bare{product.in, product.weights, product.out};
    if (grouped || args.accumulate || args.out.dtype != args.in.dtype || !library_.offers(bare))
      return false;
    round_to_fp8(head.in, false, bare.in, in_scales, queue_);
    library_.multiply(bare, kBareFactor, false);
    rescale({head.out, 1 / kBareFactor, in_scales, product.weight_scales, args.bias}, queue_);
  }

  const MatmulArgs rest = for_rows(args, Range::between(count, args.in.count));
  if (rest.in.count == 0 || multiply_fp8(rest, choices)) return true;
  const Ranking& ranking = choices.ranking(Operation::quantized_product, row_class(rest.in.count));
  std::ranges::count(ranking, Implementation::own) > 0 ? matmul_quantized(rest, queue_)
                                                       : multiply_plainly(rest);
  return true;
}

}  // namespace lockstep::cuda
