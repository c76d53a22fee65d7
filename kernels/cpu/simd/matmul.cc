// A matmul of many rows. A thread copies a block of activations into its core's cache. It then
// stages each panel a piece at a time, and runs all the block's tiles over the piece. A few
// tiles decode the piece for themselves.

#include <climits>
#include <optional>

#include "kernels/cpu/panel_queue.h"
#include "kernels/cpu/simd/dequantize.h"
#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/matmul_tile.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// A staged piece stays in the first-level cache while activations stream through.
constexpr int kPieceBytes = 18432;
/// Inputs are cut into passes so that about this many rows share the cost of staging.
constexpr int kBlockRows = 132;
/// The part of a core's cache that a block of activations may fill.
constexpr int kRoomPercent = 60;
/// Between passes a claim's sums wait in the thread's scratch memory, since the rows of the output
/// may be so far apart that they fall in the same cache sets.
constexpr int kMostClaimPanels = 64;
/// A claim may have to copy its activations, which takes about as long as half a panel.
constexpr int kLeastClaimPanels = 2;
/// With more, staging a piece once is as quick as decoding it in each.
constexpr int kMostDecodingTiles = 2;

/// Either kind of weights, as the tiles' driver sees them.
struct TiledWeights {
  explicit TiledWeights(const Matrix* matrix) : quantized(quantized::weights_of(matrix)) {
    if (quantized == nullptr) packed = static_cast<const PackedMatrix*>(matrix);
    outputs = packed != nullptr ? packed->outputs : quantized->layout.outputs;
    inputs = packed != nullptr ? packed->inputs : quantized->layout.inputs;
  }

  /// For `kBlockSteps` inputs of a panel.
  size_t block_bytes() const {
    if (packed != nullptr) return packed->block_bytes();
    return ceil_div(quantized->layout.panel_bytes * kBlockSteps, inputs);
  }

  /// Near where a panel has this input.
  const std::byte* at(int panel, int input) const {
    if (packed != nullptr) return packed->panel(panel) + input / kBlockSteps * block_bytes();
    return quantized->panel(panel * kPanelWidth / kPanel) +
           quantized->layout.panel_bytes * input / inputs;
  }

  /// Returns where in `to` the piece starts.
  template <typename Math>
  const float* stage(int panel, Range piece, float* to) const {
    if (packed == nullptr) {
      stage_quantized(*quantized, panel * kPanelWidth, piece, to);
      return to;
    }
    const auto blocks =
        Range::between(piece.first / kBlockSteps, ceil_div(piece.end(), kBlockSteps));
    stage_blocks<Math>(*packed, panel, blocks, to);
    return to + piece.first % kBlockSteps / Math::kPerWord * kPanelWidth;
  }

  const quantized::Weights* quantized;
  const PackedMatrix* packed = nullptr;
  int outputs;
  int inputs;
};

/// How one matmul is cut up: rows into blocks, and inputs into passes of whole pieces. With units,
/// a piece is a unit.
struct Blocking {
  Blocking(const Context& context, const MatmulArgs& args, const TiledWeights& weights,
           int per_word) {
    const int inputs = weights.inputs;
    const int run = weights.packed != nullptr ? kRun * per_word : kGroup;
    const int rows = args.in.count;
    const auto room =
        static_cast<int>(context.core_cache_bytes * kRoomPercent / 100 / sizeof(float)) * per_word;
    const int most_inputs = kPieceBytes / (kPanelWidth * sizeof(float)) * per_word / run * run;
    piece = args.unit > 0 ? std::min(args.unit, inputs)
                          : round_up(ceil_div(inputs, ceil_div(inputs, most_inputs)), run);
    blocks = ceil_div(rows, kBlockRows);
    const int block_rows = ceil_div(rows, blocks);
    const int pieces = ceil_div(inputs, piece);
    const int passes = ceil_div(pieces, std::max(1, room / block_rows / piece));
    const int pass_pieces = ceil_div(pieces, passes);
    pass = pass_pieces * piece;
    const bool has_passes = pass < inputs;
    most_panels = has_passes ? kMostClaimPanels : INT_MAX;
    sums_pitch = has_passes ? size_t{1} * block_rows * kPanelWidth : 0;

    constexpr int kLineFloats = kCacheLine / sizeof(float);
    const int words = ceil_div(piece, per_word);
    sums_at = round_up((words + kGroup) * kPanelWidth, kLineFloats);
    activations_at =
        sums_at + round_up(2 * (sums_pitch * most_panels + block_rows * kPanelWidth), kLineFloats);
    floats = activations_at +
             round_up(size_t{1} * block_rows * pass_pieces * round_up(words, kRun), kLineFloats);
  }

  int blocks = 0;
  int piece = 0;
  int pass = 0;
  int most_panels = 0;  ///< In a claim.
  // A thread's scratch memory, which starts with the staged piece.
  size_t sums_at = 0;
  size_t sums_pitch = 0;  ///< In sums, from one panel of a claim to the next.
  size_t activations_at = 0;
  size_t floats = 0;
};

/// Rows dealt evenly into tiles: `tall` of them have one row more than the rest.
struct Tiling {
  explicit Tiling(int rows = 1, int most_height = 1)
      : tiles(ceil_div(rows, most_height)), height(rows / tiles), tall(rows % tiles) {}

  int tiles;
  int height;
  int tall;
};

template <typename Math, typename Sum>
class MatmulWorker {
 public:
  MatmulWorker(const MatmulArgs& args, const TiledWeights& matrix, const Blocking& blocking,
               float* scratch)
      : args_(args),
        matrix_(matrix),
        blocking_(blocking),
        block_bytes_(matrix_.block_bytes()),
        tiles_decode_(kCanDecode && matrix.packed != nullptr && args.in.count > kDecodingRows &&
                      args.in.count <= kMostDecodingTiles * kDecodingRows &&
                      matrix_.inputs % kRun == 0 && args.unit % kRun == 0),
        scratch_(scratch) {}

  void run(const Claim& claim) {
    for (int first = 0; first < matrix_.inputs; first += blocking_.pass) {
      hold(share_of(args_.in.count, claim.block, blocking_.blocks),
           Range::between(first, std::min(first + blocking_.pass, matrix_.inputs)));
      Sum* sums = reinterpret_cast<Sum*>(scratch_ + blocking_.sums_at);
      for (int panel = claim.panels.first; panel < claim.panels.end(); ++panel) {
        multiply(panel, {reinterpret_cast<std::byte*>(sums), kPanelWidth * sizeof(Sum)});
        sums += blocking_.sums_pitch;
      }
    }
    if (!has_finish(args_)) return;
    const Range columns =
        Range::between(claim.panels.first * kPanelWidth,
                       std::min(claim.panels.end() * kPanelWidth, matrix_.outputs));
    for (int row = rows_.first; row < rows_.end(); ++row) {
      finish(args_, columns, row_of<float>(args_.out, row) + columns.first);
    }
  }

 private:
  alignas(kCacheLine) static inline Sum zeros[kPanelWidth] = {};

  static constexpr int kRunInputs = kRun * Math::kPerWord;
  static constexpr bool kCanDecode = kDecodingRows < kTileRows && Math::kPerWord == 1;

  static int words_in(Range inputs) { return ceil_div(inputs.count, Math::kPerWord); }

  Range piece_at(int first) const {
    return Range::between(first, std::min(first + blocking_.piece, inputs_.end()));
  }

  TileKernel kernel_for(int height) const {
    if constexpr (kCanDecode) {
      if (tiles_decode_) {
        return with_blocks(*matrix_.packed, [&]<typename Blocks>(std::type_identity<Blocks>) {
          return tile_kernel<DecodingSteps<Blocks>, Sum, kDecodingRows / 2, kDecodingRows>(height);
        });
      }
    }
    return tile_kernel<StagedSteps<Math>, Sum, 1, kTileRows>(height);
  }

  /// Makes the scratch memory hold these activations as [pieces, tiles], unless it still does.
  void hold(Range rows, Range inputs) {
    if (rows == rows_ && inputs == inputs_) return;
    rows_ = rows;
    inputs_ = inputs;
    tiling_ = Tiling(rows.count, tiles_decode_ ? kDecodingRows : kTileRows);
    kernel_ = kernel_for(tiling_.height);
    tall_kernel_ = tiling_.tall > 0 ? kernel_for(tiling_.height + 1) : nullptr;
    ahead_step_ =
        ceil_div(block_bytes_ * (kRunInputs / kBlockSteps), kPrefetchesPerRun * tiling_.tiles);
    for (int tile = 0, row = 0; tile < tiling_.tiles; ++tile) {
      const int height = tiling_.height + (tile < tiling_.tall ? 1 : 0);
      float* to = scratch_ + blocking_.activations_at;
      for (int first = inputs.first; first < inputs.end(); first += blocking_.piece) {
        const size_t width = round_up(words_in(piece_at(first)), kRun);
        copy_tile(rows.first + row, height, piece_at(first), to + row * width);
        to += rows.count * width;
      }
      row += height;
    }
  }

  static HWY_INLINE void copy_run(const float* from, float* to) {
    const hn::CappedTag<float, kRun> tag;
    if constexpr (Math::kPerWord == 2) {
      hn::StoreU(hn::LowerHalf(Math::narrow(load(from), splat(0))), tag, to);
    } else {
      for (size_t i = 0; i < kRun; i += hn::Lanes(tag)) {
        hn::StoreU(hn::LoadU(tag, from + i), tag, to + i);
      }
    }
  }

  void copy_tile(int first_row, int height, Range inputs, float* to) const {
    const int64_t stride = args_.in.stride;
    const float* from = row_of<float>(args_.in, first_row) + inputs.first;
    int left = inputs.count;
    for (; left >= kRunInputs; left -= kRunInputs, from += kRunInputs) {
      for (int row = 0; row < height; ++row, to += kRun) {
        prefetch(from + (row + height) * stride);
        copy_run(from + row * stride, to);
      }
    }
    for (int row = 0; left > 0 && row < height; ++row) {
      float padded[kRunInputs] = {};
      std::copy_n(from + row * stride, left, padded);
      copy_run(padded, to + row * kRun);
    }
  }

  /// One pass of one panel. Until the last piece of the last pass, the sums are in `held`.
  void multiply(int panel, SumRows held) const {
    const SumRows out{
        reinterpret_cast<std::byte*>(row_of<Sum>(args_.out, rows_.first) + panel * kPanelWidth),
        args_.out.stride * sizeof(Sum)};
    const int columns = std::min(kPanelWidth, matrix_.outputs - panel * kPanelWidth);
    SumRows from = held;
    if (inputs_.first == 0 && args_.accumulate) {
      std::memset(held.data, 0, rows_.count * held.pitch);
      copy_sums(out, columns, held);
    } else if (inputs_.first == 0) {
      from = {reinterpret_cast<std::byte*>(zeros), 0};
    }
    if (matrix_.packed != nullptr) matrix_.packed->prefetch_escapes(panel + 1);
    const float* in = scratch_ + blocking_.activations_at;
    for (int first = inputs_.first; first < inputs_.end(); first += blocking_.piece) {
      const Range piece = piece_at(first);
      const bool writes_out = piece.end() == matrix_.inputs && columns == kPanelWidth;
      const bool is_cold = first == inputs_.first && blocking_.sums_pitch > 0;
      const SumRows wanted = writes_out ? out : is_cold ? held : SumRows();
      if (wanted.data != nullptr) prefetch_sums<Sum>(wanted, kTileRows);
      TileCursor cursor{.in = in,
                        .steps = words_in(piece),
                        .from = std::exchange(from, held),
                        .to = writes_out ? out : held,
                        .wanted = wanted,
                        .ahead = piece.end() == inputs_.end() ? matrix_.at(panel + 1, inputs_.first)
                                                              : matrix_.at(panel, piece.end()),
                        .ahead_step = ahead_step_};
      if (tiles_decode_) {
        cursor.blocks = matrix_.at(panel, first);
        cursor.escapes = matrix_.packed->escapes_of(panel);
        cursor.shrinkage = matrix_.packed->shrinkage();
      } else {
        cursor.weights = matrix_.stage<Math>(panel, piece, scratch_);
      }
      if (tall_kernel_ != nullptr) tall_kernel_(cursor, tiling_.tall);
      kernel_(cursor, tiling_.tiles - tiling_.tall);
      in = cursor.in;
    }
    if (inputs_.end() == matrix_.inputs && columns < kPanelWidth) copy_sums(held, columns, out);
  }

  void copy_sums(SumRows from, int columns, SumRows to) const {
    for (int row = 0; row < rows_.count; ++row) {
      std::memcpy(to.data + row * to.pitch, from.data + row * from.pitch, columns * sizeof(Sum));
    }
  }

  const MatmulArgs& args_;
  const TiledWeights& matrix_;
  const Blocking& blocking_;
  size_t block_bytes_;
  bool tiles_decode_;
  float* scratch_;
  Range rows_;
  Range inputs_;  ///< Those of the current pass.
  Tiling tiling_;
  TileKernel kernel_ = nullptr;
  TileKernel tall_kernel_ = nullptr;
  size_t ahead_step_ = 0;  ///< So that the tiles of one piece prefetch the next between them.
};

template <typename Math, typename Sum>
void multiply_in_tiles(Context& context, const MatmulArgs& args, const TiledWeights& matrix) {
  const Blocking blocking(context, args, matrix, Math::kPerWord);
  auto* scratch = context.workspace.reserve<float>(context.pool.size() * blocking.floats);
  const int64_t least = std::max<int64_t>(
      ceil_div(kLeastThreadProducts, int64_t{args.in.count} * matrix.inputs * kPanelWidth),
      blocking.blocks > 1 ? kLeastClaimPanels : 1);
  PanelQueue queue(
      {blocking.blocks, ceil_div(matrix.outputs, kPanelWidth), least, blocking.most_panels},
      context.pool.size());
  context.pool.run(queue.threads(), [&](int /*task*/, int thread) {
    MatmulWorker<Math, Sum> worker(args, matrix, blocking, scratch + thread * blocking.floats);
    while (const std::optional<Claim> claim = queue.claim()) {
      worker.run(*claim);
    }
  });
}

}  // namespace

void matmul(Context& context, const MatmulArgs& args) {
  const TiledWeights matrix(args.weight);
  if (args.in.count == 0 || matrix.outputs == 0) return;
  if (matrix.inputs == 0) return write_empty_sums(args, matrix.outputs);
  if (matrix.packed != nullptr) {
    if (try_amx_matmul(context, args) || try_streamed_matmul(context, args)) return;
  } else {
    if (matrix.quantized->takes_integers) return quantized_matmul(context, args);
    if (try_dequantizing_matmul(context, args)) return;
  }
  const auto multiply = [&]<typename Math>(Math) {
    if (args.unit > 0) return multiply_in_tiles<Math, double>(context, args, matrix);
    multiply_in_tiles<Math, float>(context, args, matrix);
  };
  matrix.packed != nullptr&& multiplies_pairs(context, args) ? multiply(PairMath())
                                                             : multiply(FloatMath());
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
