#include "parallel/weights/shard_plan.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace lockstep {

Range deal(int total, int unit, int rank, int ranks) {
  const int units = ceil_div(total, unit);
  const auto start = [&](int index) {
    return std::min(total, unit * (index * (units / ranks) + std::min(index, units % ranks)));
  };
  return {start(rank), start(rank + 1) - start(rank)};
}

HeadShard shard_heads(const AttentionShape& shape, int rank, int ranks) {
  if (ranks > shape.query_heads) {
    reject("there are {} ranks, but the model has only {} query heads; use at most {} ranks", ranks,
           shape.query_heads, shape.query_heads);
  }
  const int group = shape.query_heads / shape.kv_heads;
  const Range queries = deal(shape.query_heads, 1, rank, ranks);
  const int first_kv_head = queries.first / group;
  const Range keys{first_kv_head, ceil_div(queries.end(), group) - first_kv_head};
  return {.query_heads = queries,
          .kv_heads = keys,
          .layout = {.query_heads = queries.count,
                     .kv_heads = keys.count,
                     .group = group,
                     .first_head = queries.first,
                     .head_dim = shape.head_dim}};
}

}  // namespace lockstep
