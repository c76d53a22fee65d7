// Ranks of one thread against one rank with as many threads. Both engines are loaded at once and
// take short turns, since a shared machine's speed drifts too much for separate runs to compare.
//
//   mpirun -np 2 --bind-to none ranks_bench tests/bench/llama-1b

#include <fmt/core.h>
#include <lockstep/engine.h>

#include <array>
#include <numeric>
#include <stdexcept>

#include "tests/bench/timing.h"

namespace lockstep {
namespace {

constexpr int kPrompt = 512;
constexpr int kPrefills = 15;
constexpr int kTurns = 6;  ///< Of decoding, after each prefill.
constexpr int kTurnSteps = 2;
constexpr double kTarget = 0.9;

void submit(Engine& engine) {
  Request request{.prompt = std::vector<TokenId>(kPrompt), .on_output = [](const Output&) {}};
  std::iota(request.prompt.begin(), request.prompt.end(), 0);
  request.sampling = {.temperature = 0};
  request.sampling.max_tokens = 1 + kTurns * kTurnSteps;
  request.sampling.ignore_eos = true;
  engine.submit(std::move(request));
}

/// Each side's seconds, turn by turn: the ranks, and then the threads.
using Times = std::array<std::vector<double>, 2>;

void take_turn(std::array<Engine*, 2> engines, int steps, Times& times) {
  const size_t first = times[0].size() % 2;
  for (const size_t side : {first, 1 - first}) {
    times[side].push_back(seconds_of([&] {
      for (int step = 0; step < steps; ++step) engines[side]->step();
    }));
  }
}

/// Returns whether the ranks met the target.
bool print(const char* phase, int tokens, const Times& times) {
  std::vector<double> ratios(times[0].size());
  std::ranges::transform(times[1], times[0], ratios.begin(), std::divides());
  const double ranks = tokens / std::ranges::min(times[0]);
  const double threads = tokens / std::ranges::min(times[1]);
  fmt::print("| {} | {:.1f} | {:.1f} | {:.2f} | {:.2f} |\n", phase, ranks, threads, ranks / threads,
             median(ratios));
  return ranks / threads >= kTarget;
}

bool compare(const std::string& model) {
  EngineOptions options{.model = model,
                        .load_format = "dummy",
                        .skip_tokenizer_init = true,
                        .job = Job::join(),
                        .device = "cpu",
                        .threads = 1,
                        .enable_prefix_caching = false,
                        .max_model_len = 2 * kPrompt,
                        .max_num_seqs = 1,
                        .max_num_batched_tokens = kPrompt,
                        .own_thread = false};
  Engine ranks(options);
  if (options.job->rank() != 0) {
    ranks.follow();
    return true;
  }
  options.threads = std::exchange(options.job, nullptr)->size();
  Engine threads(options);

  Times prefills;
  Times decodes;
  for (int round = 0; round < kPrefills; ++round) {
    submit(ranks);
    submit(threads);
    take_turn({&ranks, &threads}, 1, prefills);
    for (int turn = 0; turn < kTurns; ++turn) take_turn({&ranks, &threads}, kTurnSteps, decodes);
  }
  fmt::print(
      "| phase | ranks' best, tokens/s | threads' best | ratio | median ratio of a turn |\n"
      "| --- | --- | --- | --- | --- |\n");
  const bool prefill_met = print("prefill", kPrompt, prefills);
  const bool decode_met = print("decode", kTurnSteps, decodes);
  return prefill_met && decode_met;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: ranks_bench MODEL");
  return lockstep::compare(argv[1]) ? 0 : 1;
} catch (const std::exception& error) {
  std::fputs(fmt::format("{}\n", error.what()).c_str(), stderr);
  return 1;
}
