// The engine's loop runs on any executor: here one with no model, no device and no other rank.

#include "runtime/engine/engine_core.h"

#include <gtest/gtest.h>

#include "core/fail.h"

namespace lockstep {
namespace {

/// Answers each token with the next number. Like a GPU, it takes a second step before the first.
class Counter final : public Executor {
 public:
  bool has_room() const override { return steps_.size() < 2; }
  bool busy() const override { return !steps_.empty(); }
  void check() const override {}
  std::span<const RankFigures> figures() const override { return {}; }

  void submit(const StepPlan& plan) override {
    steps_.push_back(plan);
    most_in_flight = std::max(most_in_flight, steps_.size());
  }

  void submit_samples(const StepPlan& plan) override { steps_.back() = plan; }

  StepResult wait() override {
    if (broken) fail("a rank has gone");
    const std::vector<ScoredToken> previous = std::exchange(chosen_, {});
    for (const int32_t row : steps_.front().logit_rows) {
      const TokenId token = steps_.front().tokens[row];
      chosen_.push_back({.token = 1 + (token >= 0 ? token : previous[-1 - token].token)});
    }
    steps_.pop_front();
    return {.chosen = chosen_};
  }

  bool broken = false;
  size_t most_in_flight = 0;

 private:
  std::deque<StepPlan> steps_;
  std::vector<ScoredToken> chosen_;
};

TEST(EngineCore, RunsOnAnyExecutorAndPassesOnItsFailure) {
  Counter executor;
  Metrics metrics({.block_size = 4, .num_blocks = 8, .max_model_len = 32});
  OutputQueue outputs;
  EngineCore core(
      {.num_blocks = 8, .cache = {.block_size = 4}, .max_sequences = 2, .max_tokens = 8},
      {.executor = executor,
       .metrics = metrics,
       .output_queue = outputs,
       .on_figures = [](const SchedulerFigures&) {}});
  const auto add = [&](RequestId id) {
    core.add(
        {.task = std::make_shared<const Task>(Task{.id = id, .prompt = {3, 7}, .max_tokens = 4})});
  };
  std::mutex mutex;
  std::unique_lock lock(mutex);

  add(1);
  while (core.has_work()) core.step(lock);
  std::vector<TokenId> tokens;
  for (const Output& output : outputs.take(1, {}))
    tokens.insert(tokens.end(), output.tokens.begin(), output.tokens.end());
  EXPECT_EQ(tokens, (std::vector<TokenId>{8, 9, 10, 11}));
  EXPECT_EQ(executor.most_in_flight, 2);

  add(2);
  executor.broken = true;
  EXPECT_THROW(core.step(lock), Error);
}

}  // namespace
}  // namespace lockstep
