#include "core/logger.h"
#include "kernels/cuda/attention/implementations.h"
#include "kernels/cuda/cudnn/headers.h"

#ifdef LOCKSTEP_HAS_CUDNN

#include <algorithm>
#include <bit>
#include <compare>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "kernels/cuda/alignment.h"
#include "kernels/cuda/cudnn/graph.h"

namespace lockstep::cuda {
namespace {

using cudnn::Shape;
using cudnn::Tensor;

/// Earlier ones page only narrow heads.
constexpr size_t kOldestVersion = 91002;
constexpr int64_t kBatch = CudnnTables::kSequences;

/// All that a compiled graph depends on. Compiling takes about a second, so its bounds are wide.
struct Problem {
  cudnnDataType_t type = CUDNN_DATA_HALF;
  Shape query{};
  Shape query_strides{};
  Shape out_strides{};
  Shape pool{};
  Shape key_strides{};
  Shape value_strides{};
  int64_t keys = 0;

  int64_t table_length() const { return keys / pool[2]; }
  auto operator<=>(const Problem&) const = default;
};

Problem problem_of(const AttendArgs& args) {
  const auto bound = [](int count, int least) {
    return int64_t{std::bit_ceil(static_cast<uint32_t>(std::max(count, least)))};
  };
  const int64_t queries = bound(args.batch.max_query_len, 8192);
  const auto of_heads = [&](const HeadTensor& tensor) {
    return Shape{queries * tensor.row_stride, tensor.head_stride, tensor.row_stride, 1};
  };
  const auto of_pool = [](const PagedTensor& tensor) {
    return Shape{tensor.block_stride, tensor.head_stride, tensor.slot_stride, 1};
  };
  const HeadLayout& heads = args.heads;
  return {.type = args.query.dtype == DType::float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16,
          .query = {kBatch, heads.query_heads, queries, heads.head_dim},
          .query_strides = of_heads(args.query),
          .out_strides = of_heads(args.out),
          .pool = {args.cache.num_blocks, heads.kv_heads, args.cache.block_size, heads.head_dim},
          .key_strides = of_pool(args.cache.keys),
          .value_strides = of_pool(args.cache.values),
          .keys = bound(args.batch.max_key_len, 131072)};
}

bool is_plainly_causal(const AttendArgs& args) {
  const ScoreOptions& score = args.score;
  return score.window_left < 0 && score.window_right == 0 && score.softcap == 0 &&
         score.alibi_slopes == nullptr && score.relative_bias == nullptr &&
         score.mask.data == nullptr && score.sparsity.vert_stride <= 1 && score.sinks == nullptr &&
         args.log_sum_exp.data == nullptr;
}

/// The check runs on a small pool, so it would not see an offset that overflows 32 bits.
bool has_usual_layout(const AttendArgs& args) {
  constexpr int64_t kMostOffset = std::numeric_limits<int32_t>::max();
  const HeadLayout& heads = args.heads;
  const CacheView& cache = args.cache;
  const auto is_packed = [&](const HeadTensor& tensor) {
    return tensor.sequence_stride == 0 &&
           args.batch.total_queries * tensor.row_stride <= kMostOffset &&
           is_aligned(16, tensor.data, tensor.dtype, {tensor.row_stride, tensor.head_stride});
  };
  const bool whole_groups =
      heads.first_head % heads.group == 0 && heads.query_heads == heads.kv_heads * heads.group;
  return (heads.kv_heads == 1 || whole_groups) && heads.head_dim <= 256 &&
         cache.dtype == args.query.dtype && is_aligned(16, cache, heads.head_dim) &&
         256 % cache.block_size == 0 && cache.num_blocks * cache.keys.block_stride <= kMostOffset &&
         is_packed(args.query) && is_packed(args.out);
}

struct Lengths {
  Tensor queries;
  Tensor keys;
};

// cuDNN finds attention by matching a pattern, so these are the operations that it looks for.
Tensor mask_scores(cudnn::Graph& graph, Tensor scores, const Lengths& lengths) {
  constexpr cudnnDataType_t kInt = CUDNN_DATA_INT32;
  const auto index = [&](int64_t axis, cudnnDataType_t math) {
    return graph.pointwise(CUDNN_POINTWISE_GEN_INDEX, {scores}, kInt, math, axis);
  };
  const auto test = [&](cudnnPointwiseMode_t mode, const Tensor& a, const Tensor& b) {
    return graph.pointwise(mode, {a, b}, CUDNN_DATA_BOOLEAN, CUDNN_DATA_BOOLEAN);
  };
  const auto keep = [&](const Tensor& kept) {
    return graph.pointwise(CUDNN_POINTWISE_BINARY_SELECT, {scores, graph.scalar(), kept});
  };
  Tensor row = index(2, kInt);
  Tensor column = index(3, kInt);
  row = test(CUDNN_POINTWISE_CMP_LT, row, lengths.queries);
  column = test(CUDNN_POINTWISE_CMP_LT, column, lengths.keys);
  scores = keep(test(CUDNN_POINTWISE_LOGICAL_AND, row, column));

  row = index(2, CUDNN_DATA_FLOAT);
  column = index(3, CUDNN_DATA_FLOAT);
  row = graph.pointwise(CUDNN_POINTWISE_ADD, {row, lengths.keys}, kInt, kInt);
  row = graph.pointwise(CUDNN_POINTWISE_SUB, {row, lengths.queries}, kInt, kInt);
  return keep(test(CUDNN_POINTWISE_CMP_GE, row, column));
}

Tensor softmax(cudnn::Graph& graph, const Tensor& scores, cudnnDataType_t type) {
  const Tensor largest = graph.reduce_rows(CUDNN_REDUCE_TENSOR_MAX, scores);
  const Tensor below = graph.pointwise(CUDNN_POINTWISE_SUB, {scores, largest});
  const Tensor weights = graph.pointwise(CUDNN_POINTWISE_EXP, {below});
  const Tensor total = graph.reduce_rows(CUDNN_REDUCE_TENSOR_ADD, weights);
  graph.pointwise(CUDNN_POINTWISE_ADD, {largest, graph.pointwise(CUDNN_POINTWISE_LOG, {total})});
  return graph.pointwise(CUDNN_POINTWISE_DIV, {weights, total}, type);
}

cudnn::Graph make_graph(const Problem& problem) {
  cudnn::Graph graph;
  const auto numbers = [&](int64_t rows, int64_t length) {
    return graph.argument(CUDNN_DATA_INT32, {rows, 1, length, 1}, {length, length, 1, 1});
  };
  const Lengths lengths{numbers(kBatch, 1), numbers(kBatch, 1)};
  const Tensor query =
      graph.argument(problem.type, problem.query, problem.query_strides, numbers(kBatch + 1, 1));
  const Tensor out =
      graph.argument(problem.type, problem.query, problem.out_strides, numbers(kBatch + 1, 1));
  const auto load = [&](const Shape& strides, const Shape& shape, bool transposed) {
    const Tensor pool = graph.argument(problem.type, problem.pool, strides);
    Tensor loaded = graph.inner(problem.type, shape, transposed);
    graph.load_pages(pool, numbers(kBatch, problem.table_length()), lengths.keys, loaded);
    return loaded;
  };
  const auto [batch, heads, queries, head_dim] = problem.query;
  const int64_t kv_heads = problem.pool[1];

  const Tensor keys = load(problem.key_strides, {batch, kv_heads, head_dim, problem.keys}, true);
  Tensor scores = graph.inner(CUDNN_DATA_FLOAT, {batch, heads, queries, problem.keys});
  graph.multiply(query, keys, scores, lengths.queries, lengths.keys, {});
  scores = graph.pointwise(CUDNN_POINTWISE_MUL, {scores, graph.scalar()});
  scores = softmax(graph, mask_scores(graph, scores, lengths), problem.type);
  const Tensor values =
      load(problem.value_strides, {batch, kv_heads, problem.keys, head_dim}, false);
  graph.multiply(scores, values, out, lengths.queries, {}, lengths.keys);
  return graph;
}

class PagedAttention final : public CudnnAttention {
 public:
  PagedAttention(const Queue& queue, Logger log) : queue_(queue), log_(std::move(log)) {}

  bool attend(const AttendArgs& args, int first) override {
    // Its grid has room for the graph's bounds, which a short prefill would pay for.
    const bool is_long = args.batch.max_query_len >= 4 * queue_.multiprocessors();
    if (!is_long || args.batch.count - first > kBatch) return false;
    if (!is_plainly_causal(args) || !has_usual_layout(args)) return false;
    const Problem problem = problem_of(args);
    auto found = graphs_.find(problem);
    if (found == graphs_.end()) found = graphs_.emplace(problem, compile(problem)).first;
    if (!found->second) return false;
    const cudnn::Graph& graph = *found->second;

    constexpr size_t kTablesBytes = round_up(sizeof(CudnnTables), size_t{256});
    const size_t own_bytes = kTablesBytes + sizeof(int32_t) * kBatch * problem.table_length();
    const Buffer scratch = queue_.scratch(own_bytes + graph.workspace_bytes());
    auto* tables = reinterpret_cast<CudnnTables*>(scratch.get());
    auto* blocks = reinterpret_cast<int32_t*>(scratch.get() + kTablesBytes);
    fill_cudnn_tables(args, first, tables, blocks, static_cast<int>(problem.table_length()),
                      queue_);
    alignas(16) const float scale = args.score.scale;
    alignas(16) const float masked = -std::numeric_limits<float>::infinity();
    graph.run(context_,
              {tables->query_lens, tables->key_lens, tables->query_offsets, args.query.data,
               tables->out_offsets, args.out.data, args.cache.keys.data, blocks, &scale, &masked,
               &masked, args.cache.values.data, blocks},
              scratch.get() + own_bytes);
    return true;
  }

 private:
  std::optional<cudnn::Graph> compile(const Problem& problem) {
    try {
      if (cudnn::version() < kOldestVersion)
        fail("it needs cuDNN 9.10.2 or later, and there is {}", cudnn_version());
      if (!context_) context_ = cudnn::make_context(queue_.stream());
      cudnn::Graph graph = make_graph(problem);
      graph.compile(context_);
      return graph;
    } catch (const Error& error) {
      std::exchange(log_, {}).warn("cuDNN's attention cannot be set up: {}", error.what());
      return std::nullopt;
    }
  }

  const Queue& queue_;
  Logger log_;  ///< Silent after its first warning.
  cudnn::Context context_;
  std::map<Problem, std::optional<cudnn::Graph>> graphs_;
};

}  // namespace

std::unique_ptr<CudnnAttention> make_cudnn_attention(const Queue& queue, int compute_capability,
                                                     Logger log) {
  if (compute_capability < 90) return nullptr;
  return std::make_unique<PagedAttention>(queue, std::move(log));
}

std::string cudnn_version() {
  const size_t code = cudnn::version();
  if (code == 0) return "no cuDNN";
  return fmt::format("cuDNN {}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace lockstep::cuda

#else

namespace lockstep::cuda {

std::unique_ptr<CudnnAttention> make_cudnn_attention(const Queue& /*queue*/,
                                                     int /*compute_capability*/, Logger /*log*/) {
  return nullptr;
}

std::string cudnn_version() { return "built without cuDNN"; }

}  // namespace lockstep::cuda

#endif
