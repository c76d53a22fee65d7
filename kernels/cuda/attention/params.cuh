#pragma once

// What the host tells the attention kernels.
//
// The kernels' rows are pairs of a query and a head. Those that read one KV head are numbered
// `query * group + head`, so a tile of rows shares each read of the keys and values.

#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/attention_args.h"
#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// The rows of one tensor-core instruction, and also the keys or head elements that it sums over.
inline constexpr int kMmaSize = 16;
/// A wider head's sums would not fit in one warp's registers.
inline constexpr int kWidestForOneWarp = 256;
inline constexpr int kWidestHead = 576;
/// Stands for an unbounded window. Adding a position to it does not overflow.
inline constexpr int kUnbounded = 1 << 29;

/// How the rows of a tensor lie in memory.
struct RowFormat {
  int bytes = 0;
  bool fp8 = false;
  bool aligned = false;  ///< Every row starts and ends at a multiple of 16 bytes.
};

struct AttentionParams {
  /// With the keys' scale folded into the score's, and no window below 0.
  AttendArgs args;
  /// This launch's share of the batch.
  int first_sequence = 0;
  int sequences = 0;
  int max_query_len = 0;
  Divisor group;  ///< The most query heads that read one KV head here.
  Divisor block_size;
  RowFormat query_format;
  RowFormat cache_format;
  RowFormat out_format;
};

/// A bound on how many tiles of so many rows the launch's sequences make, for one KV head.
inline int64_t most_row_tiles(const AttentionParams& params, int rows) {
  const int64_t group = params.group.value();
  return std::min(params.sequences * ceil_div(params.max_query_len * group, rows),
                  params.sequences + params.args.batch.total_queries * group / rows);
}

struct RotateParams;

/// For many rows a KV head: the warps of a block share the keys, and each has rows of its own, or
/// of a wide head columns of its own.
void attend_prefill(const AttentionParams& params, const Queue& queue);
/// For few rows: warps and blocks share the rows, and each has keys of its own. For wide heads,
/// the warps of a block share the keys too, and split the columns.
/// With a `rotation`, each block first turns its own queries, and caches its own new key.
void attend_decode(const AttentionParams& params, const Queue& queue,
                   const RotateParams* rotation = nullptr);
/// For any number of rows, with the same bits for a row whatever else is in the batch. A
/// `rotation` is for decodes, as above.
void attend_spans(const AttentionParams& params, const Queue& queue,
                  const RotateParams* rotation = nullptr);

}  // namespace lockstep::cuda
