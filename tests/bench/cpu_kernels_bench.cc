// Times the CPU kernels on the cores that it may use, and gives each best time as a share of the
// machine's limits. LOCKSTEP_CPU_ISA picks the instruction set, and --benchmark_filter the cases.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <numeric>
#include <random>
#include <vector>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"

namespace lockstep {
namespace {

/// Cases take turns among copies of their data that add up to this, so none is found in a cache.
constexpr size_t kColdBytes = size_t{256} << 20;

struct Machine {
  int threads = cpu::default_threads();
  std::unique_ptr<Backend> backend =
      make_cpu_backend({.weight_type = DType::bfloat16, .threads = threads});
  DeviceLimits limits = backend->measure_limits([] {});
};

Machine& machine() {
  static Machine instance;
  return instance;
}

/// Normal numbers, which repeat after a while.
Buffer noise(size_t count, DType type, Memory kind = Memory::device, float deviation = 1) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(std::min<size_t>(count, 200'003));
  std::ranges::generate(values, [&] { return normal(generator); });
  const size_t bytes = count * size_of(type);
  const size_t period = values.size() * size_of(type);
  Buffer buffer = machine().backend->allocate(bytes, kind);
  convert(values.data(), DType::float32, buffer.get(), type, values.size());
  for (size_t at = period; at < bytes; at += period) {
    std::memcpy(&buffer[at], buffer.get(), std::min(period, bytes - at));
  }
  return buffer;
}

/// On one core, this leaves out the time that other programs take.
double seconds() {
  timespec time{};
  clock_gettime(machine().threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

struct Cost {
  double flops = 0;
  double bytes = 0;
};

template <typename Work>
void measure(benchmark::State& state, Cost cost, const Work& work) {
  std::vector<double> times;
  while (state.KeepRunning()) {
    const double start = seconds();
    work(times.size());
    times.push_back(seconds() - start);
  }
  const double best = std::ranges::min(times);
  const DeviceLimits& limits = machine().limits;
  state.counters["best_us"] = best * 1e6;
  state.counters["%peak"] = 100 * cost.flops / best / limits.flops_per_second;
  state.counters["%bandwidth"] = 100 * cost.bytes / best / limits.bytes_per_second;
}

void limits(benchmark::State& state) {
  measure(state, {}, [](size_t) {});
  state.counters = {{"GB/s", machine().limits.bytes_per_second / 1e9},
                    {"GFLOP/s", machine().limits.flops_per_second / 1e9}};
}
BENCHMARK(limits)->Iterations(1);

std::unique_ptr<Matrix> pack_rows(const Buffer& weights, int outputs, int inputs) {
  const size_t row_bytes = inputs * size_of(DType::bfloat16);
  return machine().backend->pack({outputs, inputs, [&](int first, int count, void* to) {
                                    std::memcpy(to, &weights[first * row_bytes], count * row_bytes);
                                  }});
}

void pack(benchmark::State& state) {
  constexpr int kOutputs = 16384;
  constexpr int kInputs = 2048;
  const Buffer weights = noise(size_t{kOutputs} * kInputs, DType::bfloat16);
  measure(state, {.bytes = 2.0 * kOutputs * kInputs},
          [&](size_t) { pack_rows(weights, kOutputs, kInputs); });
}
BENCHMARK(pack)->Iterations(5);

void matmul(benchmark::State& state, int outputs, int inputs, int unit) {
  const auto rows = static_cast<int>(state.range());
  const size_t count = static_cast<size_t>(outputs) * inputs;
  const Buffer weights = noise(count, DType::bfloat16);
  std::vector<std::unique_ptr<Matrix>> copies(ceil_div(kColdBytes, 2 * count));
  for (auto& copy : copies) copy = pack_rows(weights, outputs, inputs);
  const DType out_type = unit > 0 ? DType::float64 : DType::float32;
  const Buffer in = noise(static_cast<size_t>(rows) * inputs, DType::float32);
  const Buffer out = noise(static_cast<size_t>(rows) * outputs, out_type);
  const double size = static_cast<double>(count);
  measure(state, {.flops = 2 * size * rows, .bytes = 2 * size}, [&](size_t turn) {
    machine().backend->matmul({.in = {in.get(), DType::float32, rows, inputs, inputs},
                               .weight = copies[turn % copies.size()].get(),
                               .unit = unit,
                               .out = {out.get(), out_type, rows, outputs, outputs}});
  });
}

void batch_sizes(benchmark::internal::Benchmark* cases) {
  cases->ArgName("rows")->Arg(1)->Arg(4)->Arg(16)->Arg(512)->Iterations(31);
}
BENCHMARK_CAPTURE(matmul, 1b_gate_up, 16384, 2048, 0)->Apply(batch_sizes);
BENCHMARK_CAPTURE(matmul, 1b_down, 2048, 8192, 128)->Apply(batch_sizes);
BENCHMARK_CAPTURE(matmul, 1b_out, 2048, 2048, 64)->Apply(batch_sizes);
BENCHMARK_CAPTURE(matmul, 135m_qkv, 960, 576, 0)->Apply(batch_sizes);
BENCHMARK_CAPTURE(matmul, 135m_gate_up, 3072, 576, 0)->Apply(batch_sizes);
BENCHMARK_CAPTURE(matmul, 135m_down, 576, 1536, 128)->Apply(batch_sizes);

/// Float32 queries read the engine's pool; others read a cache of [blocks, slots, heads, dim].
void attend(benchmark::State& state, HeadLayout heads, DType query_type, DType cache_type) {
  constexpr int kBlockSize = 16;
  Backend& backend = *machine().backend;
  const auto count = static_cast<int>(state.range(0));
  const auto queries = static_cast<int>(state.range(1));
  const auto keys = static_cast<int>(state.range(2));
  const CacheShape shape{cache_type, kBlockSize, heads.kv_heads, heads.head_dim};
  const int blocks = count * keys / kBlockSize;
  const size_t bytes = blocks * Backend::block_bytes(shape);
  const size_t layers = ceil_div(kColdBytes, bytes);
  const Buffer pool = noise(layers * bytes / size_of(cache_type), cache_type, Memory::cache);
  const auto view_of = [&](size_t layer) {
    std::byte* data = &pool[layer * bytes];
    if (query_type == DType::float32) return backend.cache_view(shape, data, blocks);
    const int64_t slot = int64_t{heads.kv_heads} * heads.head_dim;
    return CacheView{{data, kBlockSize * slot, slot, heads.head_dim},
                     {data + bytes / 2, kBlockSize * slot, slot, heads.head_dim},
                     cache_type,
                     blocks,
                     kBlockSize};
  };
  std::vector<int32_t> table(blocks);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937(1));
  std::vector<SequenceSpan> spans(count);
  for (int i = 0; i < count; ++i) spans[i] = {i * queries, queries, keys, 0, i * blocks / count};
  const int64_t row = int64_t{heads.query_heads} * heads.head_dim;
  const Buffer query = noise(row * count * queries, query_type);
  const Buffer out = noise(row * count * queries, query_type);
  const double flops = 4.0 * static_cast<double>(row) * count * queries * (keys - queries / 2.0);
  measure(state, {flops, static_cast<double>(bytes)}, [&](size_t turn) {
    backend.attend({.query = {query.get(), query_type, 0, row, heads.head_dim},
                    .cache = view_of(turn % layers),
                    .heads = heads,
                    .batch = {spans.data(), table.data(), count},
                    .score = {.scale = 0.1F},
                    .out = {out.get(), query_type, 0, row, heads.head_dim}});
  });
}

void engine_batches(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"sequences", "queries", "keys"})->Iterations(31);
  cases->Args({1, 1, 576})->Args({1, 1, 4096})->Args({16, 1, 192});
  cases->Args({1, 512, 512})->Args({1, 512, 4096});
}
void operator_batches(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"sequences", "queries", "keys"})->Iterations(7);
  cases->Args({16, 1, 4096})->Args({1, 2048, 2048});
}
constexpr HeadLayout kSmallHeads{.query_heads = 9, .kv_heads = 3, .group = 3, .head_dim = 64};
constexpr HeadLayout kLargeHeads{.query_heads = 32, .kv_heads = 8, .group = 4, .head_dim = 128};
BENCHMARK_CAPTURE(attend, 135m, kSmallHeads, DType::float32, DType::float16)->Apply(engine_batches);
BENCHMARK_CAPTURE(attend, 8b, kLargeHeads, DType::float32, DType::float16)->Apply(operator_batches);
BENCHMARK_CAPTURE(attend, strided_bfloat16, kLargeHeads, DType::bfloat16, DType::bfloat16)
    ->Apply(operator_batches);
BENCHMARK_CAPTURE(attend, strided_float16, kLargeHeads, DType::float16, DType::float16)
    ->Apply(operator_batches);

void sample(benchmark::State& state, SampleRow row) {
  constexpr int kVocabulary = 128256;
  const Buffer logits = noise(kVocabulary, DType::float32, Memory::device, 3);
  int32_t token = 0;
  ScoredToken chosen;
  std::vector<ScoredToken> top(std::max(row.top_count, 0));
  row.noise = 1;
  // With no adjustments, the logits stay as they are.
  measure(state, {}, [&](size_t) {
    machine().backend->sample({.logits = reinterpret_cast<float*>(logits.get()),
                               .count = 1,
                               .vocabulary = kVocabulary,
                               .rows = &row,
                               .tokens = &token,
                               .chosen = &chosen,
                               .top = top.data()});
  });
}
BENCHMARK_CAPTURE(sample, greedy, SampleRow{})->Iterations(99);
BENCHMARK_CAPTURE(sample, top_p, SampleRow{.temperature = 1, .top_p = 0.9F})->Iterations(99);
BENCHMARK_CAPTURE(sample, top_k, SampleRow{.temperature = 1, .top_k = 50})->Iterations(99);
BENCHMARK_CAPTURE(sample, logprobs, SampleRow{.top_count = 20})->Iterations(99);

}  // namespace
}  // namespace lockstep
