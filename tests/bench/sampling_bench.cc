// Times the CPU sampler on one core, in microseconds a row and in copies of that row.
// LOCKSTEP_CPU_ISA picks the instruction set, and --benchmark_filter the cases.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "core/arithmetic.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/bench/timing.h"

namespace lockstep {
namespace {

constexpr int kTrials = 41;

struct Distribution {
  const char* name;
  float deviation;
  int peaks;  ///< Tokens far above the rest, as a trained model has.
};

struct Setting {
  const char* name;
  SampleRow row;
  double allowed = 1;  ///< The share of the tokens that its mask allows.
};

std::vector<float> make_logits(const Distribution& shape, int vocabulary, std::mt19937& generator) {
  std::normal_distribution<float> normal(0, shape.deviation);
  std::vector<float> logits(vocabulary);
  std::ranges::generate(logits, [&] { return normal(generator); });
  for (int peak = 0; peak < shape.peaks; ++peak) logits[generator() % vocabulary] = 18 - peak * 0.5;
  return logits;
}

std::vector<uint32_t> make_mask(double allowed, int vocabulary, std::mt19937& generator) {
  std::bernoulli_distribution allows(allowed);
  std::vector<uint32_t> mask(ceil_div(vocabulary, 32));
  for (int token = 0; token < vocabulary; ++token) {
    if (allows(generator)) mask[token / 32] |= 1U << token % 32;
  }
  return mask;
}

void sample(benchmark::State& state, Distribution shape, Setting setting, int vocabulary) {
  static const auto backend = make_cpu_backend({.threads = 1});
  std::mt19937 generator(1);
  const std::vector<float> source = make_logits(shape, vocabulary, generator);
  const std::vector<uint32_t> mask = make_mask(setting.allowed, vocabulary, generator);
  std::vector<float> logits(vocabulary);
  SampleRow& row = setting.row;
  row.first_mask = setting.allowed < 1 ? 0 : -1;
  int32_t token = 0;
  ScoredToken chosen;
  std::vector<ScoredToken> top(std::max(row.top_count, 0));
  std::vector<double> copies;
  std::vector<double> times;
  while (state.KeepRunning()) {
    // Another order each time, so that no branch is learnt and no lucky guess repeats.
    const auto middle = source.begin() + static_cast<int>(generator() % vocabulary);
    copies.push_back(1e6 *
                     seconds_of([&] { std::ranges::rotate_copy(source, middle, logits.begin()); }));
    row.noise = std::uniform_int_distribution<uint64_t>()(generator);
    times.push_back(1e6 * seconds_of([&] {
                      backend->sample({.logits = logits.data(),
                                       .count = 1,
                                       .vocabulary = vocabulary,
                                       .rows = &row,
                                       .masks = mask.data(),
                                       .tokens = &token,
                                       .chosen = &chosen,
                                       .top = top.data()});
                    }));
  }
  state.counters["median_us"] = median(times);
  state.counters["copies"] = median(times) / median(copies);
}

void register_cases() {
  constexpr SampleRow kTopP{.temperature = 1, .top_p = 0.9F};
  const Distribution shapes[] = {{"flat", 0.5F, 0}, {"broad", 3, 0}, {"peaked", 2.5F, 12}};
  const Setting settings[] = {{"greedy", {}},
                              {"temperature", {.temperature = 1}},
                              {"top_p", kTopP},
                              {"top_k", {.temperature = 1, .top_k = 50}},
                              {"top_k_top_p", {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F}},
                              {"min_p", {.temperature = 1, .min_p = 0.05F}},
                              {"logprobs", {.top_count = 20}},
                              {"greedy_masked", {}, 0.5},
                              {"top_p_most_allowed", kTopP, 0.95},
                              {"top_p_few_allowed", kTopP, 0.001}};
  for (const int vocabulary : {49152, 128256}) {
    for (const Setting& setting : settings) {
      for (const Distribution& shape : shapes) {
        const std::string name = std::to_string(vocabulary) + "/" + setting.name + "/" + shape.name;
        benchmark::RegisterBenchmark(name.c_str(), sample, shape, setting, vocabulary)
            ->Iterations(kTrials);
      }
    }
  }
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  lockstep::register_cases();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
