// Times the CUDA kernels at the shapes of Llama 3 8B, and prints the results as JSON.
// Usage: cuda_kernels_bench IMPLEMENTATION [--tiny]. Only the cases that this implementation takes
// are timed. The tiny shapes only show that it runs, on the emulator.

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/cuda/module.h"
#include "runtime/trials/program/exercises.h"
#include "runtime/trials/program/made_up.h"

namespace lockstep {
namespace {

constexpr DType kType = DType::float16;
constexpr int kBlockSize = 16;

struct Sizes {
  int heads = 32;
  int kv_heads = 8;
  int head_dim = 128;
  int prompts = 4;
  int prompt_len = 4096;
  int decodes = 64;
  int context = 1024;
  int mlp = 14336;
  int vocabulary = 128256;
  int repeats = 20;

  int hidden() const { return heads * head_dim; }
};

constexpr Sizes kTiny{.heads = 2,
                      .kv_heads = 1,
                      .head_dim = 64,
                      .prompts = 1,
                      .prompt_len = 64,
                      .decodes = 2,
                      .context = 64,
                      .mlp = 64,
                      .vocabulary = 64,
                      .repeats = 1};

/// One case's tensors, which hold normal random numbers: a GPU multiplies zeros faster.
class Case {
 public:
  Case(const KernelModule& module, const Sizes& sizes)
      : backend_(module.make_backend({.weight_type = kType})), repeats_(sizes.repeats) {}

  GpuBackend& backend() const { return *backend_; }

  /// Throws `Declined` if it is none of the operation's.
  void choose(Operation operation, Implementation which) {
    if (std::ranges::count(info_of(operation).ranking, which) == 0) throw Declined(operation);
    backend_->choices().set(operation, {which});
  }

  template <typename T>
  T* put(const std::vector<T>& items) {
    return static_cast<T*>(
        repeat(items.data(), items.size() * sizeof(T), items.size() * sizeof(T)));
  }

  void* noise(size_t count, DType type, float spread = 1) {
    const std::vector<std::byte> pattern =
        random_bytes(std::min<size_t>(count, 1000003), type, spread);
    return repeat(pattern.data(), pattern.size(), count * size_of(type));
  }

  Rows rows(int count, int width, DType type, float spread = 1) {
    return {noise(static_cast<size_t>(count) * width, type, spread), type, count, width, width};
  }

  /// The median of five runs of a graph, so that the host's launches do not count.
  double seconds(const std::function<void()>& work) {
    const auto start = backend_->make_event();
    const auto end = backend_->make_event();
    std::vector<double> runs(repeats_ > 1 ? 6 : 2);
    for (double& run : runs) {
      start->record();
      backend_->replay(1, [&] {
        for (int i = 0; i < repeats_; ++i) work();
      });
      end->record();
      end->wait([] {});
      run = end->seconds_since(*start) / repeats_;
    }
    std::sort(runs.begin() + 1, runs.end());
    return runs[runs.size() / 2];
  }

 private:
  std::vector<std::byte> random_bytes(size_t count, DType type, float spread) {
    std::vector<float> values(count);
    std::normal_distribution<float> normal(0, spread);
    std::ranges::generate(values, [&] { return normal(random_); });
    std::vector<std::byte> bytes(count * size_of(type));
    convert(values.data(), DType::float32, bytes.data(), type, count);
    return bytes;
  }

  void* repeat(const void* pattern, size_t pattern_bytes, size_t bytes) {
    std::byte* staged =
        buffers_.emplace_back(backend_->allocate(pattern_bytes, Memory::staging)).get();
    std::byte* device = buffers_.emplace_back(backend_->allocate(bytes, Memory::device)).get();
    std::memcpy(staged, pattern, pattern_bytes);
    for (size_t done = 0; done < bytes; done += pattern_bytes) {
      backend_->upload(staged, device + done, std::min(pattern_bytes, bytes - done));
    }
    return device;
  }

  std::unique_ptr<GpuBackend> backend_;
  int repeats_;
  std::vector<Buffer> buffers_;
  std::mt19937 random_{1};
};

struct AttentionShape {
  int sequences = 0;
  int query_len = 0;
  int key_len = 0;
  DType cache_type = kType;
};

/// Causal attention over a pool whose blocks are in no order.
AttendArgs make_attention(Case& bench, const Sizes& sizes, const AttentionShape& shape) {
  const int table_len = ceil_div(shape.key_len, kBlockSize);
  std::vector<int32_t> tables(shape.sequences * table_len);
  std::iota(tables.begin(), tables.end(), 0);
  std::shuffle(tables.begin(), tables.end(), std::mt19937(1));
  std::vector<SequenceSpan> spans(shape.sequences);
  for (int i = 0; i < shape.sequences; ++i) {
    spans[i] = {i * shape.query_len, shape.query_len, shape.key_len, 0, i * table_len};
  }
  const CacheShape block{shape.cache_type, kBlockSize, sizes.kv_heads, sizes.head_dim};
  const size_t pool_bytes = tables.size() * Backend::block_bytes(block);
  void* pool = bench.noise(pool_bytes / size_of(block.dtype), block.dtype);
  const int queries = shape.sequences * shape.query_len;
  const auto heads = [&] {
    return HeadTensor{bench.rows(queries, sizes.hidden(), kType).data, kType, 0, sizes.hidden(),
                      sizes.head_dim};
  };
  return {.query = heads(),
          .cache = bench.backend().cache_view(block, pool, static_cast<int>(tables.size())),
          .heads = {sizes.heads, sizes.kv_heads, sizes.heads / sizes.kv_heads, 0, sizes.head_dim},
          .batch = {.sequences = bench.put(spans),
                    .block_tables = bench.put(tables),
                    .count = shape.sequences,
                    .decode_count = shape.query_len == 1 ? shape.sequences : 0,
                    .total_queries = queries,
                    .max_query_len = shape.query_len,
                    .max_key_len = shape.key_len},
          .score = {.scale = 1 / std::sqrt(static_cast<float>(sizes.head_dim))},
          .out = heads()};
}

/// Each method gives one JSON object. `flops` and `bytes` are the least that the work needs.
class Suite {
 public:
  Suite(const KernelModule& module, const Sizes& sizes, Implementation which)
      : module_(module), sizes_(sizes), which_(which) {}

  std::string attention(std::string_view name, const AttentionShape& shape) const {
    Case bench(module_, sizes_);
    bench.choose(shape.query_len > 1 ? Operation::prefill_attention : Operation::decode_attention,
                 which_);
    const AttendArgs args = make_attention(bench, sizes_, shape);
    const double seconds = bench.seconds([&] { bench.backend().attend(args); });
    const double scores = 1.0 * shape.sequences * shape.query_len * sizes_.heads *
                          (shape.key_len - (shape.query_len - 1) / 2.0);
    const double cached = 2.0 * shape.sequences * shape.key_len * sizes_.kv_heads * sizes_.head_dim;
    const std::string fields = fmt::format(
        R"("attention": {{"sequences": {}, "query_len": {}, "key_len": {}, "heads": {}, )"
        R"("kv_heads": {}, "head_dim": {}, "dtype": "{}", "cache_dtype": "{}"}}, )",
        shape.sequences, shape.query_len, shape.key_len, sizes_.heads, sizes_.kv_heads,
        sizes_.head_dim, name_of(kType), name_of(shape.cache_type));
    return result(name, seconds, 4 * scores * sizes_.head_dim, cached * size_of(shape.cache_type),
                  fields);
  }

  std::string matmul(std::string_view name, int count, const WeightForm& form, int bits) const {
    Case bench(module_, sizes_);
    bench.choose(bits == 16 ? Operation::product : Operation::quantized_product, which_);
    const MatrixSource shape{.outputs = 2 * sizes_.mlp,
                             .inputs = sizes_.hidden(),
                             .form = form,
                             .fp8_activations = form.codes == Quantization::fp8};
    const auto weight = bench.backend().pack(trials::made_up_matrix(shape, 1, kType));
    const MatmulArgs args{.in = bench.rows(count, shape.inputs, kType),
                          .weight = weight.get(),
                          .out = bench.rows(count, shape.outputs, kType)};
    const double weights = 1.0 * shape.outputs * shape.inputs;
    return result(name, bench.seconds([&] { bench.backend().matmul(args); }), 2 * weights * count,
                  weights * bits / 8,
                  fmt::format(R"("product": {{"rows": {}, "inputs": {}, "outputs": {}}}, )", count,
                              shape.inputs, shape.outputs));
  }

  /// Every token takes all the experts, so that each has the same rows.
  std::string experts(std::string_view name, int count) const {
    constexpr int kActive = 8;
    Case bench(module_, sizes_);
    bench.choose(Operation::experts, which_);
    Workbench tensors(bench.backend());
    const trials::Problem problem{.operation = Operation::experts,
                                  .most_rows = count,
                                  .inputs = sizes_.hidden(),
                                  .outputs = sizes_.mlp / kActive,
                                  .unit = 128,
                                  .out_type = kType,
                                  .experts = kActive,
                                  .per_token = kActive,
                                  .gated = true};
    const trials::Exercise largest =
        trials::make_exercises({bench.backend(), tensors, count}, problem).back();
    const Rows out = bench.rows(count, problem.inputs, kType);
    const double weights = 3.0 * kActive * problem.inputs * problem.outputs;
    return result(
        name, bench.seconds([&] { largest.run(out); }), 2 * weights * count,
        weights * size_of(kType),
        fmt::format(R"("experts": {{"count": {}, "rows": {}, "inputs": {}, "width": {}}}, )",
                    kActive, count, problem.inputs, problem.outputs));
  }

  std::string sampling(std::string_view name, const SampleRow& row) const {
    if (which_ != Implementation::own) return {};
    Case bench(module_, sizes_);
    const int count = sizes_.decodes;
    const Rows logits = bench.rows(count, sizes_.vocabulary, DType::float32, 3);
    const SampleArgs args{.logits = static_cast<float*>(logits.data),
                          .stride = logits.stride,
                          .count = count,
                          .vocabulary = logits.width,
                          .rows = bench.put(std::vector(count, row)),
                          .tokens = bench.put(std::vector<int32_t>(count)),
                          .chosen = bench.put(std::vector<ScoredToken>(count))};
    return result(name, bench.seconds([&] { bench.backend().sample(args); }), 0,
                  4.0 * count * logits.width);
  }

 private:
  static std::string result(std::string_view name, double seconds, double flops, double bytes,
                            std::string_view more = {}) {
    return fmt::format(R"({{"name": "{}", {}"seconds": {}, "flops": {}, "bytes": {}}})", name, more,
                       seconds, flops, bytes);
  }

  const KernelModule& module_;
  const Sizes& sizes_;
  Implementation which_;
};

/// Prints a line for each case as it ends, so that a fault loses only the later ones.
void run(const Sizes& sizes, Implementation which) {
  const KernelModule& module = load_cuda_kernels();
  const Suite suite(module, sizes, which);
  const auto print = [](const auto& measure) {
    try {
      std::puts(measure().c_str());
      std::fflush(stdout);
    } catch (const Declined&) {  // NOLINT(bugprone-empty-catch): it is another implementation's.
    }
  };
  if (which == Implementation::own) {
    print([&] {
      const auto limits = module.make_backend({.weight_type = kType})->measure_limits([] {});
      return fmt::format(R"({{"bytes_per_second": {}, "flops_per_second": {}}})",
                         limits.bytes_per_second, limits.flops_per_second);
    });
  }
  const int prompt = sizes.prompt_len;
  const std::pair<const char*, AttentionShape> attentions[] = {
      {"causal prefill", {sizes.prompts, prompt, prompt}},
      {"paged decode", {sizes.decodes, 1, sizes.context}},
      {"paged decode, FP8", {sizes.decodes, 1, sizes.context, DType::fp8_e4m3}},
      {"paged decode, one long sequence", {1, 1, sizes.decodes * sizes.context}}};
  for (const auto& each : attentions)
    print([&] { return suite.attention(each.first, each.second); });
  for (const int rows : {1, prompt}) {
    const std::string size = rows == 1 ? "one token" : "a prompt";
    print([&] { return suite.matmul("gate and up, " + size, rows, {}, 16); });
    print([&] {
      return suite.matmul("FP8 gate and up, " + size, rows,
                          {Quantization::fp8, ScaleType::float32, 128}, 8);
    });
    print([&] {
      return suite.matmul("int4 gate and up, " + size, rows,
                          {Quantization::int4, ScaleType::float16, 128}, 4);
    });
    print([&] { return suite.experts("experts, " + size, rows); });
  }
  print([&] { return suite.sampling("greedy sampling", {}); });
  print([&] {
    return suite.sampling("top-p sampling", {.noise = 1, .temperature = 1, .top_p = 0.9F});
  });
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  using namespace lockstep;
  const bool tiny = argc == 3 && std::string_view(argv[2]) == "--tiny";
  for (const OperationInfo& operation : kOperations) {
    for (const Implementation which : operation.ranking) {
      if (argc != (tiny ? 3 : 2) || name_of(which) != argv[1]) continue;
      run(tiny ? kTiny : Sizes{}, which);
      return 0;
    }
  }
  std::fputs("usage: cuda_kernels_bench own|cuBLASLt|\"cuBLASLt FP8\"|cuDNN [--tiny]\n", stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
