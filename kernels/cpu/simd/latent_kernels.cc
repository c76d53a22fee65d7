#include "kernels/latent_kernels.h"

#include "kernels/cpu/key_choice.h"
#include "kernels/cpu/simd/attention_loader.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/cpu/simd/norm.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// So many tokens share the widening of a sheet of weights.
constexpr int kTaskRows = 48;
/// The keys that one task scores for one token.
constexpr int kTaskKeys = 16 * kKeyTile;

float* head_of(const HeadRows& heads, int token, int head) {
  return row_of<float>(heads.rows, token) + int64_t{head} * heads.head_stride;
}

void norm_and_turn(const PrepareHeadsArgs& args, int token, const float* in, float* out) {
  std::copy(in + args.normed, in + args.in.rows.width, out + args.normed);
  if (args.normed > 0) {
    normalize({args.weight, args.epsilon, args.bias != nullptr, args.bias}, in, args.normed, out);
  }
  const int pairs = args.angles.width / 2;
  for (int pair = 0; pair < pairs; ++pair) {
    const float* angle = row_of<float>(args.angles, token) + pair;
    float* x = out + args.first_turned + (args.adjacent ? 2 * pair : pair);
    float* y = x + (args.adjacent ? 1 : pairs);
    const float turned = *x * angle[0] - *y * angle[pairs];
    *y = *x * angle[pairs] + *y * angle[0];
    *x = turned;
  }
}

void prepare_token(const PrepareHeadsArgs& args, int token) {
  if (args.slots == nullptr) {
    for (int head = 0; head < args.heads; ++head) {
      norm_and_turn(args, token, head_of(args.in, token, head), head_of(args.out, token, head));
    }
    return;
  }
  const int64_t slot = args.slots[token];
  if (slot < 0) return;
  float key[kMaxHeadDim];
  norm_and_turn(args, token, head_of(args.in, token, 0), key);
  const CacheView& cache = args.cache;
  const int64_t start = slot / cache.block_size * cache.keys.block_stride +
                        slot % cache.block_size * cache.keys.slot_stride;
  with_format(cache.dtype, [&]<typename Format>(Format) {
    narrow<Format>(key, args.in.rows.width, cache.keys.scale,
                   static_cast<typename Format::Stored*>(cache.keys.data) + start);
  });
}

/// One head, for some tokens. The weights are read in order, `kSheet` inputs at a time.
class HeadProduct {
 public:
  explicit HeadProduct(const MultiplyHeadsArgs& args)
      : args_(args), outputs_(args.out.rows.width), pitch_(round_up(outputs_, kSheet)) {}

  size_t scratch_floats() const { return kTaskRows * (kSheet + pitch_) + kKeyTile * pitch_; }

  void run(int head, Range tokens, float* scratch) const {
    float* left = scratch;
    float* sums = left + kTaskRows * kSheet;
    float* weights = sums + kTaskRows * pitch_;
    const int inputs = args_.in.rows.width;
    for (int first = 0; first < inputs; first += kSheet) {
      const int depth = std::min(kSheet, inputs - first);
      for (int row = 0; row < tokens.count; ++row) {
        std::copy_n(head_of(args_.in, tokens.first + row, head) + first, depth,
                    left + row * kSheet);
      }
      stage(int64_t{head} * inputs + first, depth, weights);
      StagedOperand right{weights};
      multiply<FloatMath>({.left = left,
                           .out = sums,
                           .out_pitch = pitch_,
                           .rows = tokens.count,
                           .depth = {.count = depth},
                           .columns = {.count = round_up(outputs_, kLanes)},
                           .resume = first > 0},
                          right);
    }
    for (int row = 0; row < tokens.count; ++row) {
      std::copy_n(sums + row * pitch_, outputs_, head_of(args_.out, tokens.first + row, head));
    }
  }

 private:
  void stage(int64_t first_row, int rows, float* to) const {
    const size_t row_bytes = outputs_ * size_of(args_.weight_type);
    const auto* from = static_cast<const std::byte*>(args_.weights) + first_row * row_bytes;
    with_format(args_.weight_type, [&]<typename Format>(Format) {
      for (int row = 0; row < rows; ++row) {
        widen_into_sheets<Format>(from + row * row_bytes, outputs_, kKeyTile, to + row * kSheet);
      }
    });
  }

  const MultiplyHeadsArgs& args_;
  int outputs_;
  size_t pitch_;
};

/// Scores keys for one token, with a row of a product for each of its heads.
class KeyScorer {
 public:
  static constexpr size_t kScratchFloats =
      kMostIndexHeads * (kLargestIndexHead + kKeyTile) + kLargestIndexHead * kKeyTile;

  KeyScorer(const ChooseKeysArgs& args, const TokenPlace& token, float* scratch)
      : args_(args),
        view_{.cache = args.cache, .heads = {.head_dim = args.head_dim()}, .batch = args.batch},
        loader_(view_, {.sequence = token.sequence}),
        weights_(row_of<float>(args.weights, token.row)),
        queries_(scratch),
        dots_(queries_ + kMostIndexHeads * kLargestIndexHead),
        keys_(dots_ + kMostIndexHeads * kKeyTile) {
    const int dim = args.head_dim();
    for (int head = 0; head < args.heads(); ++head) {
      const float* query = row_of<float>(args.queries, token.row) + head * dim;
      widen_into_sheets<Float32>(reinterpret_cast<const std::byte*>(query), dim, args.heads(),
                                 queries_ + head * kSheet);
    }
  }

  /// The keys start a tile, and `scores` has a place for each of the sequence's.
  void score(Range keys, float* scores) const {
    KeyTile tiles[2];
    const auto find = [&](int first, KeyTile& tile) {
      tile.range = {.first = first, .count = std::clamp(keys.end() - first, 0, kKeyTile)};
      tile.kept = tile.range.count == 0 ? 0 : ~KeySet{0} >> (kKeyTile - tile.range.count);
      loader_.locate(tile);
    };
    find(keys.first, tiles[0]);
    for (int now = 0; tiles[now].kept != 0; now = 1 - now) {
      const Range range = tiles[now].range;
      find(range.end(), tiles[1 - now]);
      loader_.stage_keys<FloatMath>({tiles[now], tiles[1 - now]}, keys_);
      multiply_keys(range.count);
      add_heads(range.count, scores + range.first);
    }
  }

 private:
  void multiply_keys(int count) const {
    StagedOperand right{keys_};
    for (int first = 0; first < args_.head_dim(); first += kSheet) {
      multiply<FloatMath>(
          {.left = queries_ + place_in_sheets(args_.heads(), 0, first),
           .out = dots_,
           .out_pitch = kKeyTile,
           .rows = args_.heads(),
           .depth = Range::between(first, std::min(first + kSheet, args_.head_dim())),
           .columns = {.count = round_up(count, kLanes)},
           .resume = first > 0},
          right);
    }
  }

  void add_heads(int count, float* scores) const {
    for (int key = 0; key < count; key += kLanes) {
      Floats sum = splat(0);
      for (int head = 0; head < args_.heads(); ++head) {
        const Floats dot = load(dots_ + head * kKeyTile + key);
        sum = hn::MulAdd(hn::IfThenElseZero(dot > splat(0), dot), splat(weights_[head]), sum);
      }
      store_some(sum, scores + key, count - key);
    }
  }

  const ChooseKeysArgs& args_;
  AttendArgs view_;
  TileLoader loader_;
  const float* weights_;
  float* queries_;
  float* dots_;
  float* keys_;
};

class CpuLatentKernels final : public LatentKernels {
 public:
  explicit CpuLatentKernels(Context& context) : context_(context) {}

  void prepare_heads(const PrepareHeadsArgs& args) override {
    if (args.slots != nullptr) check_head_dim(args.in.rows.width);
    for_each_row(context_.pool, args.in.rows.count, int64_t{args.heads} * args.in.rows.width * 4,
                 [&](int token) { prepare_token(args, token); });
  }

  void multiply_heads(const MultiplyHeadsArgs& args) override {
    const HeadProduct product(args);
    const size_t floats = product.scratch_floats();
    auto* scratch = context_.workspace.reserve<float>(context_.pool.size() * floats);
    const int tokens = args.in.rows.count;
    const int shares = ceil_div(tokens, kTaskRows);
    context_.pool.run(args.heads * shares, [&](int task, int thread) {
      product.run(task / shares, share_of(tokens, task % shares, shares),
                  scratch + thread * floats);
    });
  }

  void choose_keys(const ChooseKeysArgs& args) override {
    ThreadPool& pool = context_.pool;
    auto* scratch = context_.workspace.reserve<float>(pool.size() * KeyScorer::kScratchFloats);
    for (choice_.start(args); choice_.next_turn();) {
      const std::span<const TokenPlace> tokens = choice_.turn();
      const int parts = ceil_div(choice_.most_scored(), kTaskKeys);
      pool.run(static_cast<int>(tokens.size()) * parts, [&](int task, int thread) {
        const TokenPlace& token = tokens[task / parts];
        const int first = task % parts * kTaskKeys;
        if (first >= token.scored) return;
        KeyScorer(args, token, scratch + thread * KeyScorer::kScratchFloats)
            .score(Range::between(first, std::min(first + kTaskKeys, token.scored)), token.scores);
      });
      pool.run(static_cast<int>(tokens.size()),
               [&](int task, int /*thread*/) { write_choice(args, tokens[task]); });
    }
  }

 private:
  Context& context_;
  KeyChoice choice_;
};

}  // namespace

std::unique_ptr<LatentKernels> make_latent_kernels(Context& context) {
  return std::make_unique<CpuLatentKernels>(context);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
