#include "kernels/cpu/attention_plan.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "core/fail.h"

namespace lockstep::cpu {
namespace {

constexpr int kDefaultPartitionLen = 256;
constexpr int kMinBlockRows = 24;
constexpr int kTasksPerThread = 4;
constexpr int kMaxSplitStates = 16384;
constexpr size_t kUsualTasks = 1024;

/// The part of `keys` in the windows of the positions from `first` to `last`.
Range clip_to_windows(Range keys, const ScoreOptions& score, int64_t first, int64_t last) {
  const auto clip = [&](int64_t key) {
    return static_cast<int>(std::clamp<int64_t>(key, keys.first, keys.end()));
  };
  return Range::between(score.window_left < 0 ? keys.first : clip(first - score.window_left),
                        score.window_right < 0 ? keys.end() : clip(last + score.window_right + 1));
}

KeySet set_of(Range keys) {
  if (keys.count <= 0) return 0;
  return ~KeySet{0} >> (kKeyTile - keys.count) << (keys.first % kKeyTile);
}

template <typename T>
KeySet entries_above_zero(const std::byte* row, Range keys,
                          T largest = std::numeric_limits<T>::max()) {
  KeySet kept = 0;
  for (int key = keys.first; key < keys.end(); ++key) {
    const T entry = reinterpret_cast<const T*>(row)[key];
    kept |= KeySet{entry > 0 && entry <= largest} << (key % kKeyTile);
  }
  return kept;
}

/// A float is above zero if its bits, as a signed integer, are above 0 and at most infinity's.
KeySet kept_by_mask(const std::byte* row, DType type, Range keys) {
  switch (type) {
    case DType::uint8:
      return entries_above_zero<uint8_t>(row, keys);
    case DType::int32:
      return entries_above_zero<int32_t>(row, keys);
    case DType::int64:
      return entries_above_zero<int64_t>(row, keys);
    case DType::float16:
      return entries_above_zero<int16_t>(row, keys, 0x7c00);
    case DType::bfloat16:
      return entries_above_zero<int16_t>(row, keys, 0x7f80);
    case DType::float32:
      return entries_above_zero<int32_t>(row, keys, 0x7f800000);
    case DType::float64:
      return entries_above_zero<int64_t>(row, keys, 0x7ff0000000000000);
    default:
      reject("an attention mask cannot be {}; use uint8", name_of(type));
  }
}

KeySet kept_by_pattern(const AttendArgs& args, int head, int position, Range keys) {
  const BlockSparsity& pattern = args.score.sparsity;
  const int64_t global_head = args.heads.first_head + head;
  const int64_t step = pattern.head_sliding_step;
  const int64_t offset = 1 + (step >= 0 ? global_head : -global_head / args.heads.group) * step;
  const int64_t last_remote = int64_t{position} / pattern.block_size - pattern.local_blocks;
  KeySet kept = 0;
  for (int key = keys.first; key < keys.end();) {
    const int64_t block = key / pattern.block_size;
    const int end =
        static_cast<int>(std::min<int64_t>((block + 1) * pattern.block_size, keys.end()));
    if (block > last_remote || (block + offset) % pattern.vert_stride == 0) {
      kept |= set_of(Range::between(key, end));
    }
    key = end;
  }
  return kept;
}

/// Reading a key costs about as much as scoring it for a few rows.
int64_t cost_of(const QueryBlock& block) { return int64_t{block.rows() + 4} * block.keys.count; }

}  // namespace

void AttentionPlan::build(const AttendArgs& args, int threads) {
  partition_len_ = args.partition_len > 0 ? args.partition_len : kDefaultPartitionLen;
  int64_t rows = 0;
  for (const SequenceSpan& span : std::span(args.batch.sequences, args.batch.count)) {
    rows += int64_t{span.query_len} * args.heads.query_heads;
  }
  const auto block_rows = static_cast<int>(
      std::clamp<int64_t>(rows / (threads * kTasksPerThread), kMinBlockRows, kMaxBlockRows));
  blocks_.clear();
  for (int sequence = 0; sequence < args.batch.count; ++sequence) {
    add_blocks(args, sequence, block_rows);
  }
  add_tasks(threads);
}

void AttentionPlan::add_blocks(const AttendArgs& args, int sequence, int block_rows) {
  const SequenceSpan& span = args.batch.sequences[sequence];
  const HeadLayout& heads = args.heads;
  // Heads with patterns of their own would each pay for the keys of the others.
  const BlockSparsity& pattern = args.score.sparsity;
  const int most_heads = pattern.vert_stride > 1 && pattern.head_sliding_step > 0 ? 1 : block_rows;
  for (int head = 0; head < heads.query_heads;) {
    const int global = heads.first_head + head;
    const int count =
        std::min({heads.group - global % heads.group, heads.query_heads - head, most_heads});
    QueryBlock block{.sequence = sequence,
                     .kv_head = global / heads.group - heads.first_head / heads.group,
                     .heads = {.first = head, .count = count}};
    // Later queries see more keys, and long tasks should start first.
    for (int end = span.query_len; end > 0; end = block.queries.first) {
      block.queries = Range::between(std::max(0, end - block_rows / count), end);
      const Range all{.count = span.key_len};
      block.keys = clip_to_windows(all, args.score, position_of(span, block.queries.first),
                                   position_of(span, end - 1));
      const Range covered = args.partitions.count > 0 ? all : block.keys;
      block.partitions =
          Range::between(covered.first / partition_len_,
                         static_cast<int>(ceil_div(int64_t{covered.end()}, partition_len_)));
      blocks_.push_back(block);
    }
    head += count;
  }
}

void AttentionPlan::add_tasks(int threads) {
  tasks_.clear();
  tasks_.reserve(kUsualTasks);
  partitions_done_.assign(blocks_.size(), 0);
  split_states_ = 0;
  most_rows_ = 0;
  int64_t total_cost = 0;
  for (const QueryBlock& block : blocks_) total_cost += cost_of(block);
  int64_t cost_left = total_cost;
  for (int index = 0; index < std::ssize(blocks_); ++index) {
    QueryBlock& block = blocks_[index];
    most_rows_ = std::max(most_rows_, block.rows());
    const int64_t states = int64_t{block.rows()} * block.partitions.count;
    const bool is_long = cost_of(block) * threads * kTasksPerThread > total_cost;
    if (threads == 1 || !is_long || block.partitions.count < 2 ||
        split_states_ + states > kMaxSplitStates) {
      tasks_.push_back({index, block.partitions});
      cost_left -= cost_of(block);
      continue;
    }
    block.first_state = split_states_;
    split_states_ += static_cast<int>(states);
    // Long runs stream well, and short ones at the end let the threads finish together.
    const int64_t each = std::max<int64_t>(1, cost_of(block) / block.partitions.count);
    for (Range run{.first = block.partitions.first}; run.end() < block.partitions.end();) {
      const int64_t wanted = cost_left / (2 * threads * each);
      const int left = block.partitions.end() - run.end();
      run = {.first = run.end(), .count = static_cast<int>(std::clamp<int64_t>(wanted, 1, left))};
      tasks_.push_back({index, run});
      cost_left -= each * run.count;
    }
  }
}

bool AttentionPlan::completes_block(const AttentionTask& task) {
  const int done = std::atomic_ref(partitions_done_[task.block]) += task.partitions.count;
  return done == blocks_[task.block].partitions.count;
}

KeySet find_kept_keys(const AttendArgs& args, const QueryBlock& block, Range keys, KeySet* rows) {
  const SequenceSpan& span = args.batch.sequences[block.sequence];
  const ScoreOptions& score = args.score;
  KeySet any = 0;
  for (int query = block.queries.first; query < block.queries.end(); ++query) {
    const int position = position_of(span, query);
    const Range window = clip_to_windows(keys, score, position, position);
    KeySet kept = set_of(window);
    if (score.mask.data != nullptr) {
      const std::byte* row = address_of(score.mask, args.batch, block.sequence, query, 0);
      kept = kept_by_mask(row, score.mask.dtype, window);
    }
    // The heads of a block share one pattern.
    if (score.sparsity.vert_stride > 1) {
      kept &= kept_by_pattern(args, block.heads.first, position, window);
    }
    rows = std::fill_n(rows, block.heads.count, kept);
    any |= kept;
  }
  return any;
}

void check_head_dim(int head_dim) {
  if (head_dim > kMaxHeadDim) {
    reject("the head size is {}, but the CPU kernels take at most {}", head_dim, kMaxHeadDim);
  }
}

std::byte* address_of(const HeadTensor& tensor, const SequenceBatch& batch, int sequence, int query,
                      int head) {
  const int64_t row = int64_t{batch.sequences[sequence].first_row} + query;
  const int64_t offset =
      sequence * tensor.sequence_stride + row * tensor.row_stride + head * tensor.head_stride;
  return static_cast<std::byte*>(tensor.data) +
         offset * static_cast<int64_t>(size_of(tensor.dtype));
}

}  // namespace lockstep::cpu
