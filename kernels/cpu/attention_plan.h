#pragma once

// How attention is cut into tasks, and which keys each query keeps. No choice made here changes a
// result: keys are always tiled and partitioned by their position in the sequence.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/range.h"
#include "kernels/attention_args.h"

namespace lockstep::cpu {

inline constexpr int kKeyTile = 64;
inline constexpr int kMaxBlockRows = 192;
inline constexpr int kMaxHeadDim = 576;

/// One bit for each key of a tile.
using KeySet = uint64_t;

/// Queries and heads of one sequence that read the same KV head. Its rows are [queries, heads].
struct QueryBlock {
  int sequence = 0;
  int kv_head = 0;
  Range queries;
  Range heads;
  Range keys;  ///< Those in any of its windows.
  Range partitions;
  /// If not negative, tasks share its partitions, whose states go here as [partitions, rows].
  int first_state = -1;

  int rows() const { return queries.count * heads.count; }
};

struct AttentionTask {
  int block = 0;
  Range partitions;
};

class AttentionPlan {
 public:
  void build(const AttendArgs& args, int threads);

  int partition_len() const { return partition_len_; }
  const QueryBlock& block(int index) const { return blocks_[index]; }
  std::span<const AttentionTask> tasks() const { return tasks_; }
  /// Notes that a task of a split block is done. The last one is told so, and merges them all.
  bool completes_block(const AttentionTask& task);
  int split_states() const { return split_states_; }
  int most_rows() const { return most_rows_; }

 private:
  void add_blocks(const AttendArgs& args, int sequence, int block_rows);
  void add_tasks(int threads);

  int partition_len_ = 0;
  int split_states_ = 0;
  int most_rows_ = 0;
  std::vector<QueryBlock> blocks_;
  std::vector<AttentionTask> tasks_;
  std::vector<int> partitions_done_;  ///< For each block.
};

/// Writes, for each row of the block, which of `keys` it keeps, and returns their union. The keys
/// are all in one tile.
KeySet find_kept_keys(const AttendArgs& args, const QueryBlock& block, Range keys, KeySet* rows);

constexpr int position_of(const SequenceSpan& span, int query) {
  return query + span.key_len - span.query_len;
}

void check_head_dim(int head_dim);

/// The address of a query's head.
std::byte* address_of(const HeadTensor& tensor, const SequenceBatch& batch, int sequence, int query,
                      int head);

}  // namespace lockstep::cpu
