// Times one plan and its commit, for 256 running and 10,000 waiting requests, beside copying 4 MB.

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "runtime/scheduling/scheduler.h"
#include "tests/bench/timing.h"

namespace lockstep {
namespace {

constexpr int kRunning = 256;
constexpr int kWaiting = 10'000;
constexpr int kSteps = 512;

void measure(const char* name, int prompt_length, const SamplingParams& sampling) {
  // The pool has no room to spare, so that new blocks come from evicting cached ones.
  Scheduler scheduler({.num_blocks = kRunning * ((prompt_length + 400) / 16),
                       .cache = {.block_size = 16},
                       .max_sequences = kRunning,
                       .max_tokens = 8192});
  std::mt19937 random(1);
  const auto token = [&] { return static_cast<TokenId>(random() % 128'256); };
  RequestId last_id = 0;
  const auto add = [&] {
    Task task{.id = ++last_id,
              .prompt = std::vector<TokenId>(prompt_length - random() % 16),
              .sampling = sampling,
              .max_tokens = 64 + static_cast<int>(random() % 320)};
    std::ranges::generate(task.prompt, token);
    scheduler.add(std::make_shared<const Task>(std::move(task)));
  };

  std::vector<ScoredToken> chosen(kRunning);
  std::vector<std::byte> message;
  const std::vector<char> from(4 << 20, 1);
  std::vector<char> to(from.size());
  std::vector<double> steps;
  std::vector<double> copies;
  for (int step = -kSteps; step < kSteps; ++step) {
    while (scheduler.figures().waiting < kWaiting) add();
    for (ScoredToken& each : chosen) each.token = token();
    const double taken = 1e6 * seconds_of([&] {
                           scheduler.plan()->write(message);
                           scheduler.commit({.chosen = chosen});
                         });
    if (step < 0) continue;
    steps.push_back(taken);
    copies.push_back(1e6 * seconds_of([&] { std::memcpy(to.data(), from.data(), from.size()); }));
  }
  const double mean = std::reduce(steps.begin(), steps.end()) / kSteps;
  fmt::print("{:<36} median {:4.0f} us, mean {:4.0f} us; the copy {:4.0f} us; mean / copy {:.2f}\n",
             name, median(steps), mean, median(copies) * to.back(), mean / median(copies));
}

}  // namespace
}  // namespace lockstep

int main() {  // NOLINT(bugprone-exception-escape)
  lockstep::measure("prompts of 256", 256, {.top_p = 0.9F});
  lockstep::measure("prompts of 1,024", 1024, {.top_p = 0.9F});
  lockstep::measure("prompts of 4,096", 4096, {.top_p = 0.9F});
  lockstep::measure("prompts of 1,024, with a penalty", 1024,
                    {.top_p = 0.9F, .frequency_penalty = 0.5F});
}
