// How many drafts are verified. That they change no answer is a property in scheduler_test.cc.

#include <gtest/gtest.h>

#include "runtime/scheduling/text_lookup.h"
#include "tests/runtime/simulation.h"

namespace lockstep {
namespace {

using Tokens = std::vector<TokenId>;

SpeculativeConfig matches(int shortest, int longest) {
  return {.lookup_min = shortest, .lookup_max = longest};
}

TEST(TextLookup, FollowsTheLongestMatchAndOfThoseTheLatest) {
  const Tokens text{1, 2, 3, 7, 7, 9, 2, 3, 8, 8, 3, 6, 1, 2, 3};
  EXPECT_EQ(look_up(text, {}, matches(1, 9), 3).tokens, (Tokens{7, 7, 9}));
  EXPECT_EQ(look_up(text, {}, matches(1, 9), 3).matched, 3);
  EXPECT_EQ(look_up(text, {}, matches(4, 9), 3).matched, 0);
  EXPECT_EQ(look_up(text, {}, matches(1, 2), 2).tokens, (Tokens{8, 8}));
  EXPECT_EQ(look_up(text, {}, matches(1, 1), 7).tokens, (Tokens{6, 1, 2, 3, 6, 1, 2}));
  EXPECT_EQ(look_up(text, Tokens{6, 1, 2, 3, 5}, matches(1, 9), 3).tokens, Tokens{5});
  EXPECT_EQ(look_up(Tokens{1, 2}, Tokens{2}, matches(1, 9), 3).matched, 0);
}

TEST(TextLookup, KeepsItsPlaceAcrossAnEdit) {
  const Tokens source{1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 0, 7, 0};
  const auto next = [&](const Tokens& text, int shortest = 1) {
    return look_up(text, source, matches(shortest, 9), 2).tokens;
  };
  EXPECT_EQ(next({1, 2, 3, 4, 50}), (Tokens{6, 7}));
  EXPECT_EQ(next({1, 2, 3, 4, 50, 51, 6}), (Tokens{7, 8}));
  EXPECT_EQ(next({1, 2, 3, 4, 50, 7}), (Tokens{8, 9}));
  EXPECT_EQ(next({1, 2, 3, 4, 50, 7}, 2), Tokens());
}

/// How many drafts it wants after `count` guesses in turn, each with so long a match.
int worth_after(int count, bool right, int matched, const DraftPrice& price) {
  Drafter drafter;
  const std::vector<ScoredToken> generated{{.token = 1}};
  for (int turn = 0; turn < count; ++turn) {
    drafter.guess({right ? 1 : 2}, matched, 0);
    drafter.learn(generated, {});
  }
  return drafter.worth(matched, 8, price);
}

TEST(Drafter, LearnsFromGuessesThatWereNeverVerified) {
  EXPECT_EQ(worth_after(0, true, 1, {.each = 0.3}), 0);
  EXPECT_GT(worth_after(20, true, 1, {.each = 0.3}), 0);
  EXPECT_GT(worth_after(0, false, 30, {.each = 0.3}), 2);
  EXPECT_EQ(worth_after(20, false, 30, {.each = 0.3}), 0);
  EXPECT_EQ(worth_after(20, true, 30, {.each = 0.3}), 8);
  EXPECT_EQ(worth_after(20, true, 30, {.each = 0.3, .any = 9}), 0);
  EXPECT_EQ(worth_after(20, true, 30, {.each = 0.3, .few = 3, .many = 2}), 3);
  EXPECT_EQ(worth_after(20, false, 30, {}), 8);
}

class Proposing : public testing::TestWithParam<size_t> {
 protected:
  /// Runs so many requests at once. Draft i is right if `is_right(i)`, and else is `wrong`.
  SchedulerFigures run(int requests, const std::function<bool(size_t)>& is_right,
                       TokenId wrong = 5) {
    Simulation simulation(config, GetParam());
    simulation.propose = [&](DraftRequest& request) {
      request.drafts = drafts_alone(request, config.cache);
      for (size_t index = 0; index < request.drafts.size(); ++index) {
        if (!is_right(request.sequence->tokens.size() + index)) request.drafts[index] = wrong;
      }
    };
    for (int id = 0; id < requests; ++id) {
      task.id = id;
      simulation.scheduler.add(std::make_shared<const Task>(task));
    }
    simulation.finish_all();
    for (int id = 0; id < requests; ++id) {
      EXPECT_EQ((simulation.answers[{id, 0}]), answer_alone(task, 0, config.cache));
    }
    Task longer = task;
    std::ranges::copy(simulation.answers[{0, 0}], std::back_inserter(longer.prompt));
    cached_tokens = simulation.scheduler.cached_tokens(longer);
    return simulation.scheduler.figures();
  }

  static bool always(size_t /*position*/) { return true; }
  static bool never(size_t /*position*/) { return false; }

  SchedulerConfig config{.num_blocks = 2000,
                         .cache = layout_of(4),
                         .max_sequences = 64,
                         .max_tokens = 512,
                         .speculation = {.method = DraftMethod::draft_model, .max_drafts = 4},
                         .draft_costs = {.row = 0.1, .round = 0.1}};
  Task task{.prompt = {1, 2, 3}, .max_tokens = 101, .vocab_size = 1000};
  int cached_tokens = 0;
};
INSTANTIATE_TEST_SUITE_P(InFlight, Proposing, testing::Values(1, 2));

TEST_P(Proposing, CountsEachStepsDraftsAndThoseAccepted) {
  config.speculation.adaptive = false;
  const SchedulerFigures right = run(1, always);
  EXPECT_EQ(std::tuple(right.drafts, right.draft_tokens, right.accepted_tokens),
            std::tuple(20, 80, 80));
  const SchedulerFigures wrong = run(1, never);
  EXPECT_EQ(std::tuple(wrong.drafts, wrong.draft_tokens, wrong.accepted_tokens),
            std::tuple(99, 96 * 4 + 3 + 2 + 1, 0));
}

TEST_P(Proposing, FollowsTheAcceptanceAndTheLoad) {
  EXPECT_GE(run(1, always).accepted_tokens, 75);
  EXPECT_LE(run(1, never).draft_tokens, 390 / 8);  // Of those without adapting.
  EXPECT_GE(run(1, [](size_t position) { return position > 40; }).accepted_tokens, 35);
  EXPECT_EQ(run(64, always).draft_tokens, 0);
}

TEST_P(Proposing, ADraftThatSpoilsItsChunkFailsNothing) {
  for (const int state_blocks : {0, 3}) {
    config.cache.state_blocks = state_blocks;
    EXPECT_GT(run(2, [](size_t position) { return position < 30; }, kPoison).accepted_tokens, 0);
  }
}

TEST_P(Proposing, AnAnswerKeepsItsSnapshots) {
  config.cache.state_blocks = 3;
  EXPECT_GT(run(1, always).accepted_tokens, 60);
  EXPECT_EQ(cached_tokens, 96);
}

TEST(TextLookup, LeavesPlanningAheadAloneUntilItHasDrafts) {
  for (const int shortest : {30, 1}) {
    SchedulerConfig config{.num_blocks = 99,
                           .cache = layout_of(4),
                           .max_sequences = 1,
                           .max_tokens = 32,
                           .speculation = default_lookup()};
    config.speculation.lookup_min = shortest;
    Simulation simulation(config, 2);
    const Task task{.prompt = {0, 1, 2, 3, 4}, .max_tokens = 60, .vocab_size = 5};
    simulation.scheduler.add(std::make_shared<const Task>(task));
    size_t ahead = 0;
    for (; simulation.scheduler.has_work(); ahead += simulation.in_flight()) simulation.step();
    EXPECT_EQ((simulation.answers[{0, 0}]), answer_alone(task, 0));
    EXPECT_EQ(ahead == 59, shortest == 30);
    EXPECT_EQ(simulation.scheduler.figures().accepted_tokens > 0, shortest == 1);
  }
}

}  // namespace
}  // namespace lockstep
