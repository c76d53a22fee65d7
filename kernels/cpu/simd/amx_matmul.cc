// A matmul of bfloat16 weights on AMX, for any number of rows. A thread splits a block of
// activations into its core's cache, and runs each panel past the block's bands.

#include <atomic>
#include <climits>

#include "kernels/cpu/panel_queue.h"
#include "kernels/cpu/simd/amx_tile.h"
#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

#if HWY_TARGET == HWY_AVX3

namespace {

/// Inputs are cut into passes so that this many rows share each read of the weights.
constexpr int kBlockRows = 96;
/// The part of a core's cache that a block of activations may fill.
constexpr int kRoomPercent = 60;
/// Weights that only one band uses pass through this many staged chunks.
constexpr int kRingChunks = 2 * kStagedAhead;
/// How far ahead a stream is read.
constexpr size_t kLeadBytes = 24 << 10;
/// A claim may have to split its activations, which takes as long as a few panels.
constexpr int kLeastClaimPanels = 12;

/// How one matmul is cut up: rows into bands and blocks of bands, and inputs into passes.
struct Blocking {
  Blocking(const Context& context, const MatmulArgs& args, int inputs)
      : terms(context.rounds_matmul_inputs ? 1 : kExactTerms) {
    const int rows = args.in.count;
    tiles = rows > amx::kMostRows ? 2 : 1;
    tile_rows = ceil_div(rows, tiles * ceil_div(rows, kMostBandRows));
    bands = ceil_div(rows, band_rows());

    const int piece = args.unit > 0 ? std::min(args.unit, inputs) : kChunk;
    const int piece_chunks = ceil_div(piece, kChunk);
    const int pieces = ceil_div(inputs, piece);
    const auto room = static_cast<int>(context.core_cache_bytes * kRoomPercent / 100 /
                                       (piece_chunks * chunk_bytes()));
    const int wanted_bands = std::min(bands, kBlockRows / kMostBandRows);
    const int pass_pieces = ceil_div(pieces, ceil_div(pieces, std::max(1, room / wanted_bands)));
    pass = pass_pieces * piece;
    pass_chunks = pass_pieces * piece_chunks;
    blocks = ceil_div(bands, std::max(1, room / pass_pieces));

    terms_at = std::max(pass_chunks, kRingChunks) * sizeof(float) * kChunkWords;
    bytes = terms_at + ceil_div(bands, blocks) * band_bytes();
  }

  int band_rows() const { return tiles * tile_rows; }
  /// Of a band's terms.
  size_t chunk_bytes() const { return amx::kRowBytes * terms * band_rows(); }
  size_t band_bytes() const { return pass_chunks * chunk_bytes(); }

  int terms;      ///< Of each input.
  int tiles = 0;  ///< In a band.
  int tile_rows = 0;
  int bands = 0;
  int blocks = 0;
  int pass = 0;
  int pass_chunks = 0;
  // A thread's scratch memory, which starts with a staged panel.
  size_t terms_at = 0;
  size_t bytes = 0;
};

/// One thread's panels, which it reads as one stream. A thread that has finished its own joins in.
struct alignas(2 * kCacheLine) Share {
  explicit Share(Range panels) : next(panels.first), end(panels.end()) {}

  std::atomic<int> next;
  int end;
};

template <typename Blocks, int kTerms, int kTiles, bool kOnGrid>
class AmxWorker {
 public:
  AmxWorker(const MatmulArgs& args, const Blocking& blocking, std::byte* scratch)
      : args_(args),
        matrix_(static_cast<const PackedMatrix&>(*args.weight)),
        blocking_(blocking),
        scratch_(scratch) {}

  void run(const Claim& claim) {
    const Range bands = share_of(blocking_.bands, claim.block, blocking_.blocks);
    for (int first = 0; first < matrix_.inputs; first += blocking_.pass) {
      hold(bands, Range::between(first, std::min(first + blocking_.pass, matrix_.inputs)));
      for (int panel = claim.panels.first; panel < claim.panels.end(); ++panel) {
        ReadAhead ahead = read_ahead({.first = panel + 1, .count = 1});
        for (int band = bands.first; band < bands.end(); ++band) multiply(band, panel, ahead);
      }
    }
  }

  /// For one band and one pass, where each weight is used once.
  void stream(Share& share, bool is_own) {
    std::optional<ReadAhead> ahead;
    for (int last = 0; share.next.load(std::memory_order_relaxed) < share.end;) {
      const int panel = share.next.fetch_add(1, std::memory_order_relaxed);
      if (panel >= share.end) return;
      hold({.count = 1}, {.count = matrix_.inputs});
      if (!ahead || !is_own || panel != last + 1) {
        ahead = read_ahead(Range::between(panel, is_own && !ahead ? share.end : panel + 1));
        ahead->advance(kLeadBytes);
      }
      multiply(0, last = panel, *ahead);
    }
  }

 private:
  using Sum = std::conditional_t<kOnGrid, double, float>;

  Range rows_of(int band) const {
    const int first = band * blocking_.band_rows();
    return Range::between(first, std::min(first + blocking_.band_rows(), args_.in.count));
  }
  /// Rows beyond the matmul's hold anything, and their sums are dropped.
  std::byte* terms_of(int band) const {
    return scratch_ + blocking_.terms_at + (band - bands_.first) * blocking_.band_bytes();
  }

  /// Makes the scratch memory hold these activations' terms, unless it still does.
  void hold(Range bands, Range inputs) {
    if (bands == bands_ && inputs == inputs_) return;
    bands_ = bands;
    inputs_ = inputs;
    const size_t term_pitch = blocking_.chunk_bytes() / kTerms;
    const int64_t stride = args_.in.stride;
    for (int band = bands.first; band < bands.end(); ++band) {
      const Range rows = rows_of(band);
      for (int row = rows.first; row < rows.end(); ++row) {
        const float* from = row_of<float>(args_.in, row);
        std::byte* to = terms_of(band) + (row - rows.first) * amx::kRowBytes;
        for (Chunks chunks(inputs, args_.unit); !chunks.done(); chunks.next()) {
          const Range chunk = chunks.inputs();
          prefetch_far(from + stride + chunk.first);
          prefetch_far(from + stride + chunk.first + kLanes);
          split_into_terms<kTerms>(from + chunk.first, chunk.count, to, term_pitch);
          to += kTerms * term_pitch;
        }
      }
    }
  }

  /// From this pass of the first panel to that of the last, at the pace at which the bands use it.
  ReadAhead read_ahead(Range panels) const {
    const auto address = [&](int panel, int input) {
      return matrix_.panel(panel) + ceil_div(input, kBlockSteps) * matrix_.block_bytes();
    };
    const int64_t chunks = int64_t{ceil_div(inputs_.count, kChunk)} * panels.count * bands_.count;
    return {address(panels.first, inputs_.first), address(panels.end() - 1, inputs_.end()),
            chunks * kSlotsInChunk / 2};
  }

  HWY_INLINE void multiply(int band, int panel, ReadAhead& ahead) {
    const Range rows = rows_of(band);
    const Range columns =
        Range::between(panel * kPanelWidth, std::min((panel + 1) * kPanelWidth, matrix_.outputs));
    const bool stages = band == bands_.first;
    const bool resumes = !kOnGrid && inputs_.first > 0;
    if (stages) matrix_.prefetch_escapes(panel + 1);
    for (int row = 0; resumes && row < rows.count; ++row) {
      widen<Float32>(row_of<float>(args_.out, rows.first + row) + columns.first, columns.count,
                     sums_ + row * kPanelWidth);
    }
    multiply_band<Blocks, kTerms, kTiles, kOnGrid>(
        {.matrix = &matrix_,
         .panel = panel,
         .inputs = inputs_,
         .unit = args_.unit,
         .rows = rows.count,
         .tile_rows = blocking_.tile_rows,
         .terms = terms_of(band),
         .staged = reinterpret_cast<float*>(scratch_),
         .ring = bands_.count > 1 ? UINT_MAX : kRingChunks - 1,
         .stages = stages,
         .sums = sums_,
         .totals = totals_,
         .out = reinterpret_cast<std::byte*>(row_of<Sum>(args_.out, rows.first) + columns.first),
         .out_pitch = args_.out.stride * sizeof(Sum),
         .resumes = resumes},
        ahead);
    write(rows, columns);
  }

  void write(Range rows, Range columns) {
    const bool finishes = inputs_.end() == matrix_.inputs && has_finish(args_);
    const bool adds = args_.accumulate || inputs_.first > 0;
    for (int row = rows.first, at = 0; row < rows.end(); ++row, at += kPanelWidth) {
      if constexpr (kOnGrid) {
        write_totals(totals_ + at, columns.count, adds,
                     row_of<double>(args_.out, row) + columns.first);
      } else {
        if (finishes) finish(args_, columns, sums_ + at);
        write_sums(sums_ + at, columns.count, row_of<float>(args_.out, row) + columns.first);
      }
    }
  }

  alignas(kCacheLine) float sums_[kMostBandRows * kPanelWidth];
  alignas(kCacheLine) double totals_[kMostBandRows * kPanelWidth];
  const MatmulArgs& args_;
  const PackedMatrix& matrix_;
  const Blocking& blocking_;
  std::byte* scratch_;
  Range bands_;
  Range inputs_;  ///< Those of the current pass.
};

template <typename Worker>
void multiply_with(Context& context, const MatmulArgs& args, const Blocking& blocking) {
  const auto& matrix = static_cast<const PackedMatrix&>(*args.weight);
  const int64_t products = int64_t{args.in.count} * matrix.inputs * matrix.outputs;
  const int threads = std::clamp<int64_t>(products / kLeastThreadProducts, 1, context.pool.size());
  const size_t shares_at = threads * blocking.bytes;
  auto* scratch = context.workspace.reserve<std::byte>(shares_at + (threads + 1) * sizeof(Share));
  const auto run = [&](const auto& work) {
    context.pool.run(threads, [&](int task, int /*thread*/) {
      const amx::Registers registers(blocking.tile_rows);
      Worker worker(args, blocking, scratch + task * blocking.bytes);
      work(worker, task);
    });
  };
  if (blocking.bands == 1 && blocking.pass >= matrix.inputs) {
    auto* shares = reinterpret_cast<Share*>(scratch + round_up(shares_at, sizeof(Share)));
    for (int i = 0; i < threads; ++i) {
      std::construct_at(shares + i, share_of(matrix.panels(), i, threads));
    }
    run([&](Worker& worker, int task) {
      for (int i = 0; i < std::min(threads, 1 + kHelpedShares); ++i) {
        worker.stream(shares[(task + i) % threads], i == 0);
      }
    });
  } else {
    const int least =
        std::min(kLeastClaimPanels, ceil_div(blocking.blocks * matrix.panels(), threads));
    PanelQueue queue({blocking.blocks, matrix.panels(), least}, threads);
    run([&](Worker& worker, int /*task*/) {
      while (const std::optional<Claim> claim = queue.claim()) worker.run(*claim);
    });
  }
}

template <typename Blocks, int kTerms, int kTiles>
void multiply_in_bands(Context& context, const MatmulArgs& args, const Blocking& blocking) {
  if (args.unit > 0)
    return multiply_with<AmxWorker<Blocks, kTerms, kTiles, true>>(context, args, blocking);
  multiply_with<AmxWorker<Blocks, kTerms, kTiles, false>>(context, args, blocking);
}

template <typename Blocks, int kTerms>
void multiply_terms(Context& context, const MatmulArgs& args, const Blocking& blocking) {
  if (blocking.tiles == 1) return multiply_in_bands<Blocks, kTerms, 1>(context, args, blocking);
  multiply_in_bands<Blocks, kTerms, 2>(context, args, blocking);
}

}  // namespace

bool try_amx_matmul(Context& context, const MatmulArgs& args) {
  const auto& matrix = static_cast<const PackedMatrix&>(*args.weight);
  if (!context.has_amx || matrix.dtype != DType::bfloat16 || args.unit % kBlockSteps != 0) {
    return false;
  }
  const Blocking blocking(context, args, matrix.inputs);
  const auto multiply = [&]<typename Blocks>(Blocks) {
    if (blocking.terms == 1) return multiply_terms<Blocks, 1>(context, args, blocking);
    multiply_terms<Blocks, kExactTerms>(context, args, blocking);
  };
  matrix.coded ? multiply(CodedBlocks()) : multiply(PlainBlocks<BFloat16>());
  return true;
}

#else

bool try_amx_matmul(Context& /*context*/, const MatmulArgs& /*args*/) { return false; }

#endif

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
