// Times the CUDA kernels at the shapes of Llama 3 8B, and prints the results as JSON.
// Usage: cuda_kernels_bench [--tiny]. The tiny shapes only show that it runs, on the emulator.

#include <fmt/core.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <exception>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/cuda/module.h"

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

  Backend& backend() const { return *backend_; }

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

  std::unique_ptr<Matrix> matrix(int outputs, int inputs) {
    const std::vector<std::byte> pattern = random_bytes(inputs + outputs, kType, 0.02F);
    const size_t row_bytes = inputs * size_of(kType);
    return backend_->pack({outputs, inputs, [&](int first, int count, void* to) {
                             for (int i = 0; i < count; ++i) {
                               std::memcpy(static_cast<std::byte*>(to) + i * row_bytes,
                                           &pattern[(first + i) * size_of(kType)], row_bytes);
                             }
                           }});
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

  std::unique_ptr<Backend> backend_;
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
  Suite(const KernelModule& module, const Sizes& sizes) : module_(module), sizes_(sizes) {}

  std::string attention(std::string_view name, const AttentionShape& shape) const {
    Case bench(module_, sizes_);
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

  std::string matmul(std::string_view name, int count, int outputs) const {
    Case bench(module_, sizes_);
    const auto weight = bench.matrix(outputs, sizes_.hidden());
    const MatmulArgs args{.in = bench.rows(count, sizes_.hidden(), kType),
                          .weight = weight.get(),
                          .out = bench.rows(count, outputs, kType)};
    const double weights = 1.0 * outputs * sizes_.hidden();
    return result(name, bench.seconds([&] { bench.backend().matmul(args); }), 2 * weights * count,
                  weights * size_of(kType));
  }

  std::string sampling(std::string_view name, const SampleRow& row) const {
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
};

void run(const Sizes& sizes) {
  const KernelModule& module = load_cuda_kernels();
  const auto backend = module.make_backend({.weight_type = kType});
  const DeviceLimits limits = backend->measure_limits([] {});
  const Suite suite(module, sizes);
  const std::vector<std::string> cases = {
      suite.attention("causal prefill", {sizes.prompts, sizes.prompt_len, sizes.prompt_len}),
      suite.attention("paged decode", {sizes.decodes, 1, sizes.context}),
      suite.attention("paged decode, FP8", {sizes.decodes, 1, sizes.context, DType::fp8_e4m3}),
      suite.attention("paged decode, one long sequence", {1, 1, sizes.decodes * sizes.context}),
      suite.matmul("gate and up, one token", 1, 2 * sizes.mlp),
      suite.matmul("gate and up, a prompt", sizes.prompt_len, 2 * sizes.mlp),
      suite.sampling("greedy sampling", {}),
      suite.sampling("top-p sampling", {.uniform = 0.5, .temperature = 1, .top_p = 0.9F})};
  fmt::print(
      "{{\"device\": \"{}\", \"bytes_per_second\": {}, \"flops_per_second\": {}, \"cases\": [\n"
      "{}\n]}}\n",
      backend->traits().description, limits.bytes_per_second, limits.flops_per_second,
      fmt::join(cases, ",\n"));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  const bool tiny = argc == 2 && std::string_view(argv[1]) == "--tiny";
  if (argc > 1 && !tiny) {
    std::fputs("usage: cuda_kernels_bench [--tiny]\n", stderr);
    return 2;
  }
  lockstep::run(tiny ? lockstep::kTiny : lockstep::Sizes{});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
