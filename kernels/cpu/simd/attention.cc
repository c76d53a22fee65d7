// Flash attention. One kernel serves prefill and decode, so a row goes through the same operations
// in both: its keys in tiles, its tiles in partitions, and its partitions merged in order.

#include "kernels/cpu/simd/attention_loader.h"
#include "kernels/cpu/simd/attention_softmax.h"
#include "kernels/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// With weights up to e to this power, the reference seldom moves after a partition's first tile.
constexpr float kSlack = 5;
/// Rows go through each stage in groups, so that a stage's operands stay in the first-level cache.
constexpr int kGroupRows = 24;
/// For more rows than this, it pays to widen a 16-bit tile once for them all.
constexpr int kMostInPlaceRows = 2 * kProductRows;

/// Where each array is in a thread's scratch memory, in floats.
struct ScratchLayout {
  ScratchLayout(int head_dim, int rows)
      : width(round_up(head_dim, kLanes)),
        state_pitch(SoftmaxState::pitch(width)),
        keys(kGroupRows * kKeyTile),
        values(keys + round_up(width, 4) * kKeyTile),
        queries(values + round_up(width, kSheet) * kKeyTile),
        partial(queries + round_up(width, kSheet) * rows),
        merged(partial + rows * state_pitch),
        size(merged + rows * state_pitch) {}

  int width;
  size_t state_pitch;
  size_t scores = 0;
  size_t keys;
  size_t values;
  size_t queries;
  size_t partial;
  size_t merged;
  size_t size;
};

/// What the tasks of one call share.
struct Call {
  const AttendArgs& args;
  AttentionPlan& plan;
  ScratchLayout layout;
  float* split_states;
};

/// One thread's work on one block.
class BlockWorker {
 public:
  BlockWorker(const Call& call, int block, float* scratch)
      : call_(call),
        args_(call.args),
        layout_(call.layout),
        block_(call.plan.block(block)),
        loader_(args_, block_),
        rows_(block_.rows()),
        scratch_(scratch) {}

  template <typename Math>
  void attend(const AttentionTask& task) {
    const Range partitions = task.partitions;
    const int64_t length = call_.plan.partition_len();
    unread_ = Range::between(
        static_cast<int>(std::max<int64_t>(partitions.first * length, block_.keys.first)),
        static_cast<int>(std::min<int64_t>(partitions.end() * length, block_.keys.end())));
    find_tile(*next_);
    loader_.prefetch_whole(*next_);
    load_queries<Math>();
    if (block_.first_state < 0) {
      return merge_and_write([&](int partition) {
        attend_partition<Math>(partition, scratch_ + layout_.partial);
        return scratch_ + layout_.partial;
      });
    }
    for (int partition = partitions.first; partition < partitions.end(); ++partition) {
      attend_partition<Math>(partition, split_states(partition));
    }
    if (!call_.plan.completes_block(task)) return;
    merge_and_write([&](int partition) { return split_states(partition); });
  }

 private:
  int query_of(int row) const { return block_.queries.first + row / block_.heads.count; }
  int head_of(int row) const { return block_.heads.first + row % block_.heads.count; }

  std::byte* address(const HeadTensor& tensor, int row) const {
    return address_of(tensor, args_.batch, block_.sequence, query_of(row), head_of(row));
  }

  SoftmaxState state(float* states, int row) const {
    return {states + row * layout_.state_pitch, layout_.width};
  }

  float* split_states(int partition) const {
    const int first = block_.first_state + (partition - block_.partitions.first) * rows_;
    return call_.split_states + first * layout_.state_pitch;
  }

  template <typename Math>
  void load_queries() const {
    const int words = args_.heads.head_dim / Math::kPerWord;
    const DType type = Math::kPerWord == 1 ? args_.query.dtype : DType::float32;
    with_format(type, [&]<typename Format>(Format) {
      for (int row = 0; row < rows_; ++row) {
        widen_into_sheets<Format>(address(args_.query, row), words, rows_,
                                  scratch_ + layout_.queries + row * kSheet);
      }
    });
  }

  /// Takes the next tile in which any row keeps a key. After the last, it keeps none.
  void find_tile(KeyTile& tile) {
    const int length = call_.plan.partition_len();
    tile.kept = 0;
    while (tile.kept == 0 && unread_.count > 0) {
      const int key = unread_.first;
      const int count = std::min({kKeyTile - key % kKeyTile, length - key % length, unread_.count});
      tile.range = {.first = key, .count = count};
      unread_ = Range::between(key + count, unread_.end());
      tile.kept = find_kept_keys(args_, block_, tile.range, tile.kept_by);
    }
    loader_.locate(tile);
  }

  template <typename Math>
  void attend_partition(int partition, float* states) {
    for (int row = 0; row < rows_; ++row) state(states, row).clear();
    while (next_->kept != 0 && next_->range.first / call_.plan.partition_len() == partition) {
      std::swap(now_, next_);
      find_tile(*next_);
      for (int row = 0; row < rows_; row += kGroupRows) {
        const Range rows = Range::between(row, std::min(row + kGroupRows, rows_));
        KeySet kept = 0;
        for (int i = rows.first; i < rows.end(); ++i) kept |= now_->kept_by[i];
        if (kept == 0) continue;
        score<Math>(rows, span_of(kept));
        weigh<Math>(rows, states);
        add_values<Math>(rows, span_of(kept), states);
        staged_ = true;
      }
      staged_ = false;
    }
  }

  template <typename Math>
  bool reads_in_place() const {
    return std::is_same_v<Math, FloatMath> && rows_ <= kMostInPlaceRows &&
           size_of(args_.cache.dtype) == 2;
  }

  template <typename Math>
  void score(Range rows, Range keys) const {
    const auto multiply_by = [&]<typename Used>(Used, auto right) {
      const int words = args_.heads.head_dim / Math::kPerWord;
      for (int first = 0; first < words; first += kSheet) {
        multiply<Used>(
            {.left = scratch_ + layout_.queries + place_in_sheets(rows_, rows.first, first),
             .out = scratch_ + layout_.scores,
             .out_pitch = kKeyTile,
             .rows = rows.count,
             .depth = Range::between(first, std::min(first + kSheet, words)),
             .columns = Range::between(keys.first / kLanes * kLanes, round_up(keys.end(), kLanes)),
             .resume = first > 0},
            right);
      }
    };
    if (reads_in_place<Math>() && loader_.has_key_lanes()) {
      return with_16_bits([&]<typename Format>(Format) {
        multiply_by(FloatMath(), CachedKeys<Format>({*now_, *next_}));
      });
    }
    if (!staged_) loader_.stage_keys<Math>({*now_, *next_}, scratch_ + layout_.keys);
    multiply_by(Math(), StagedOperand{scratch_ + layout_.keys});
  }

  /// Calls `visit` with the format of a 16-bit cache.
  template <typename Visitor>
  HWY_INLINE void with_16_bits(const Visitor& visit) const {
    args_.cache.dtype == DType::float16 ? visit(Float16()) : visit(BFloat16());
  }

  template <typename Math>
  void add_values(Range rows, Range keys, float* states) const {
    const Range depth =
        Range::between(keys.first / Math::kPerWord, ceil_div(keys.end(), Math::kPerWord));
    const Product product{.left = scratch_ + layout_.scores + depth.first,
                          .out = state(states, rows.first).values(),
                          .out_pitch = layout_.state_pitch,
                          .rows = rows.count,
                          .depth = depth,
                          .columns = {.count = layout_.width},
                          .resume = true};
    if (reads_in_place<Math>() && loader_.has_value_runs()) {
      return with_16_bits([&]<typename Format>(Format) {
        CachedValues<Format> values({*now_, *next_});
        multiply<FloatMath>(product, values);
      });
    }
    if (!staged_) loader_.stage_values<Math>({*now_, *next_}, scratch_ + layout_.values);
    StagedOperand values{scratch_ + layout_.values};
    multiply<Math>(product, values);
  }

  template <typename Math>
  void weigh(Range rows, float* states) const {
    WeighOptions options{.scale = args_.score.scale * args_.cache.keys.scale,
                         .slack = args_.partitions.count > 0 ? 0 : kSlack};
    float* scores = scratch_ + layout_.scores;
    if (changes_scores(args_.score)) {
      const SequenceSpan& span = args_.batch.sequences[block_.sequence];
      const int first_key = now_->range.first / kKeyTile * kKeyTile;
      for (int row = rows.first; row < rows.end(); ++row) {
        const int distance = first_key - position_of(span, query_of(row));
        change_scores(args_.score, options.scale, {block_.sequence, head_of(row), distance},
                      scores + (row - rows.first) * kKeyTile);
      }
      options.scale = 1;
    }
    for (int row = rows.first; row < rows.end(); ++row, scores += kKeyTile) {
      weigh_scores<Math>(scores, now_->kept_by[row], options, state(states, row));
    }
  }

  template <typename StatesOf>
  void merge_and_write(const StatesOf& states_of) const {
    float* merged = scratch_ + layout_.merged;
    for (int row = 0; row < rows_; ++row) state(merged, row).clear();
    for (int partition = block_.partitions.first; partition < block_.partitions.end();
         ++partition) {
      float* states = states_of(partition);
      for (int row = 0; row < rows_; ++row) {
        if (partition < args_.partitions.count) write_partition(state(states, row), row, partition);
        state(merged, row).merge(state(states, row));
      }
    }
    for (int row = 0; row < rows_; ++row) {
      const SoftmaxState total = state(merged, row);
      if (args_.score.sinks != nullptr) total.add_sink(args_.score.sinks[head_of(row)]);
      write_values(total, address(args_.out, row));
      if (args_.log_sum_exp.data == nullptr) continue;
      *reinterpret_cast<float*>(address(args_.log_sum_exp, row)) =
          total.reference() + std::log(total.total_weight());
    }
  }

  void write_partition(const SoftmaxState& part, int row, int partition) const {
    const PartitionOutputs& to = args_.partitions;
    const int64_t head = int64_t{block_.sequence} * args_.heads.query_heads + head_of(row);
    const int64_t index = head * to.count + partition;
    to.exp_sums[index] = part.total_weight();
    to.max_scores[index] = part.total_weight() == 0 ? -kInfinity : part.reference();
    write_values(part, static_cast<std::byte*>(to.outputs) +
                           index * args_.heads.head_dim * size_of(args_.out.dtype));
  }

  void write_values(const SoftmaxState& from, std::byte* to) const {
    const float weight = from.total_weight();
    const float divisor = weight == 0 ? 1 : weight / args_.cache.values.scale;
    with_format(args_.out.dtype, [&]<typename Format>(Format) {
      narrow<Format>(from.values(), args_.heads.head_dim, divisor, to);
    });
  }

  const Call& call_;
  const AttendArgs& args_;
  const ScratchLayout& layout_;
  const QueryBlock& block_;
  TileLoader loader_;
  int rows_;
  float* scratch_;
  Range unread_;  ///< The task's keys after `next_`.
  KeyTile tiles_[2];
  KeyTile* now_ = &tiles_[0];
  KeyTile* next_ = &tiles_[1];
  bool staged_ = false;  ///< Whether an earlier group of rows has loaded `now_`.
};

bool can_multiply_pairs(const Context& context, const AttendArgs& args) {
  return context.has_bfloat16_dot && args.query.dtype == DType::bfloat16 &&
         args.cache.dtype == DType::bfloat16 && !args.cache.packed &&
         args.heads.head_dim % kLanes == 0;
}

}  // namespace

void attend(Context& context, const AttendArgs& args) {
  check_head_dim(args.heads.head_dim);
  AttentionPlan& plan = context.attention;
  plan.build(args, context.pool.size());
  const ScratchLayout layout(args.heads.head_dim, plan.most_rows());
  const size_t own_floats = context.pool.size() * layout.size;
  auto* scratch =
      context.workspace.reserve<float>(own_floats + plan.split_states() * layout.state_pitch);
  const Call call{args, plan, layout, scratch + own_floats};
  const bool in_pairs = can_multiply_pairs(context, args);

  context.pool.run(static_cast<int>(plan.tasks().size()), [&](int index, int thread) {
    const AttentionTask& task = plan.tasks()[index];
    BlockWorker worker(call, task.block, scratch + thread * layout.size);
    if (in_pairs) {
      worker.attend<PairMath>(task);
    } else {
      worker.attend<FloatMath>(task);
    }
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
