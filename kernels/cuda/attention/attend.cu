#include <algorithm>

#include "core/arithmetic.h"
#include "kernels/cuda/alignment.h"
#include "kernels/cuda/attention/implementations.h"
#include "kernels/cuda/attention/operations.h"
#include "kernels/cuda/attention/params.cuh"
#include "kernels/cuda/attention/plain.cuh"
#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/rotary.cuh"

namespace lockstep::cuda {
namespace {

RowFormat format_of(const HeadTensor& tensor, int head_dim) {
  return {.bytes = head_dim * 2,
          .aligned = is_aligned(
              16, tensor.data, tensor.dtype,
              {head_dim, tensor.sequence_stride, tensor.row_stride, tensor.head_stride})};
}

RowFormat format_of(const CacheView& cache, int head_dim) {
  return {.bytes = head_dim * static_cast<int>(size_of(cache.dtype)),
          .fp8 = is_fp8(cache.dtype),
          .aligned = is_aligned(16, cache, head_dim)};
}

AttentionParams make_params(AttendArgs args) {
  if (!is_fp8(args.cache.dtype)) args.cache.keys.scale = args.cache.values.scale = 1;
  args.score.scale *= args.cache.keys.scale;
  for (int* side : {&args.score.window_left, &args.score.window_right}) {
    *side = *side < 0 ? kUnbounded : std::min(*side, kUnbounded);
  }
  if (args.partitions.outputs == nullptr) args.partitions.count = 0;
  const int head_dim = args.heads.head_dim;
  return {.args = args,
          .group = Divisor(std::min(args.heads.group, args.heads.query_heads)),
          .block_size = Divisor(std::max(args.cache.block_size, 1)),
          .query_format = format_of(args.query, head_dim),
          .cache_format = format_of(args.cache, head_dim),
          .out_format = format_of(args.out, head_dim)};
}

/// Whether sequences of several queries are better off with the kernel that splits keys: if a
/// prefill block would be mostly padding, or if a few of them would walk a long prefix while most
/// of the chip stood idle.
bool suits_decode(const AttentionParams& params, const Queue& queue) {
  constexpr int kFewRows = 32;
  constexpr int kManyKeys = 1024;
  const AttendArgs& args = params.args;
  const int block_rows = args.heads.head_dim > kWidestForOneWarp ? 32 : 128;
  const int64_t rows = int64_t{params.max_query_len} * params.group.value();
  const int64_t blocks = ceil_div(rows, block_rows) * params.sequences * args.heads.kv_heads;
  const int keys = std::min(args.batch.max_key_len, args.score.window_left + params.max_query_len);
  return rows <= kFewRows || (4 * blocks <= queue.multiprocessors() && keys >= kManyKeys);
}

/// Gives `launch` the batch's decodes, and then the rest.
template <typename Launch>
void for_each_share(const AttendArgs& args, Launch launch) {
  const SequenceBatch& batch = args.batch;
  if (batch.count == 0 || batch.max_query_len == 0) return;
  if (args.heads.query_heads == 0 || args.heads.head_dim == 0) return;
  require_head_dim(args.heads.head_dim);
  require_cache_type(args.cache.dtype, args.query.dtype);

  AttentionParams params = make_params(args);
  const int decodes = batch.max_query_len == 1 ? batch.count : batch.decode_count;
  // A block goes through its launch's sequences to find its own, and a sparse indexer makes one
  // of every token.
  constexpr int kMostWideSequences = 1024;
  const int most = args.heads.head_dim > kWidestForOneWarp ? kMostWideSequences : decodes;
  for (; params.first_sequence < decodes; params.first_sequence += most) {
    params.sequences = std::min(most, decodes - params.first_sequence);
    params.max_query_len = 1;
    launch(params);
  }
  if (decodes == batch.count) return;
  params.first_sequence = decodes;
  params.sequences = batch.count - decodes;
  params.max_query_len = batch.max_query_len;
  launch(params);
}

}  // namespace

void attend(const AttendArgs& args, const Queue& queue) {
  attend_as_chosen(args, queue, Choices(), nullptr);
}

void attend_as_chosen(const AttendArgs& args, const Queue& queue, const Choices& choices,
                      CudnnAttention* cudnn) {
  for_each_share(args, [&](const AttentionParams& params) {
    const bool decodes = params.max_query_len == 1;
    const Operation operation =
        decodes ? Operation::decode_attention : Operation::prefill_attention;
    choices.run(operation, 0, [&](Implementation which) {
      if (which == Implementation::cudnn)
        return cudnn != nullptr && cudnn->attend(args, params.first_sequence);
      if (which == Implementation::plain) {
        attend_plainly(params, queue);
      } else if (decodes || suits_decode(params, queue)) {
        attend_decode(params, queue);
      } else {
        attend_prefill(params, queue);
      }
      return true;
    });
  });
}

void attend_in_spans(const AttendArgs& args, const Queue& queue) {
  for_each_share(args, [&](const AttentionParams& params) { attend_spans(params, queue); });
}

bool attend_rotating(const RotateAndCacheArgs& rotation, const AttendArgs& args, bool deterministic,
                     const Queue& queue) {
  const HeadLayout& heads = args.heads;
  if (args.batch.max_query_len != 1 || heads.query_heads == 0) return false;
  if (heads.head_dim % kWide != 0 || heads.head_dim > kWidestForOneWarp) return false;
  AttentionParams params = make_params(args);
  RotateParams planned = plan_rotation(rotation);
  if (deterministic) planned.square_type = DType::float64;
  // With more rows, several blocks would read the new key.
  if (!planned.wide || params.group.value() > kMmaSize) return false;
  params.sequences = args.batch.count;
  params.max_query_len = 1;
  (deterministic ? attend_spans : attend_decode)(params, queue, &planned);
  return true;
}

}  // namespace lockstep::cuda
