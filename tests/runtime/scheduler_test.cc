#include <algorithm>
#include <numeric>
#include <ranges>

#include "tests/runtime/simulation.h"
#include "tests/support/property.h"

namespace lockstep {
namespace {

uint64_t weak_hash(const void*, size_t, uint64_t seed) { return (seed + 1) % 2; }

Task task_of(RequestId id, int prompt_length, int max_tokens) {
  Task task{.id = id, .prompt = std::vector<TokenId>(prompt_length), .max_tokens = max_tokens};
  std::iota(task.prompt.begin(), task.prompt.end(), static_cast<TokenId>(id * 1000));
  return task;
}

void add(Simulation& simulation, const Task& task) {
  simulation.scheduler.add(std::make_shared<const Task>(task));
  if (std::ranges::count(task.prompt, kPoison) > 0) simulation.poisoned.insert(task.id);
  for (const auto& [choice, tokens] : task.resume) simulation.answers[{task.id, choice}] = tokens;
}

/// Prompts are mostly zeros, so that they often share prefixes with each other and with answers.
Task random_task(RequestId id, const SchedulerConfig& config, bool encoder, int short_context) {
  const int cross_blocks = encoder ? pick(1, config.num_blocks / 2) : 0;
  const int block_size = config.cache.block_size;
  // The most that admission lets through, so that it is put to the test too.
  const int slots = config.cache.longest(int64_t{config.num_blocks} * config.cache.decoder_groups(),
                                         cross_blocks * block_size);
  Task task = task_of(id, encoder ? 1 : pick(1, std::min(slots, 20)), 0);
  for (TokenId& token : task.prompt) token = std::max(0, pick(-25, 4));
  task.max_tokens = pick(encoder, std::min(slots + 1 - task.prompt_length(), 12));
  task.sampling.n = std::max(1, pick(-2, 4));
  if (pick(0, 3) == 0) task.sampling.prompt_logprobs = 0;
  if (pick(0, 1) == 0) task.end_tokens = {4};
  task.seed = pick(0, 2);
  task.priority = pick(0, 4) / 4;
  task.cache_salt = std::string(pick(0, 4) / 4, 's');
  if (encoder) {
    task.encoder_input.assign(cross_blocks * block_size - pick(0, block_size - 1), pick(0, 1));
    for (const TokenId token : task.encoder_input) task.cache_salt += std::to_string(token);
  }
  task.short_context = short_context;
  task.long_salt = task.cache_salt + "long";
  task.vocab_size = 5;
  if (pick(0, 3) == 0) task.grammar = std::make_shared<NoRepeats>();
  if (task.max_tokens > 0 && pick(0, 4) == 0) {
    task.sampling.prompt_logprobs.reset();
    for (int choice = 0; choice < task.sampling.n; ++choice) {
      std::vector<TokenId> tokens = answer_alone(task, choice, config.cache);
      tokens.resize(pick(0, static_cast<int>(tokens.size()) - 1));
      task.resume.push_back({choice, tokens});
    }
  }
  return task;
}

/// From one to four, the widest first.
std::vector<int> random_windows() {
  std::vector<int> windows(std::max(1, pick(0, 4)));
  for (int& window : windows) window = std::max(0, pick(-3, 9));
  std::ranges::sort(windows, {}, [](int window) { return window == 0 ? -99 : -window; });
  return windows;
}

const SchedulerConfig kRoomy{
    .num_blocks = 64, .cache = layout_of(4), .max_sequences = 8, .max_tokens = 16};

/// The parameter is the number of steps in flight.
class Scheduling : public testing::TestWithParam<size_t> {};
INSTANTIATE_TEST_SUITE_P(InFlight, Scheduling, testing::Values(1, 2));

TEST_P(Scheduling, EveryRequestGetsItsOwnAnswerAndEveryBlockComesBack) {
  uint64_t preemptions = 0;
  uint64_t host_hits = 0;
  int imports = 0;
  uint64_t hits = 0;
  uint64_t mixed_hits = 0;
  uint64_t state_hits = 0;
  size_t failures = 0;
  std::map<std::pair<bool, DraftMethod>, uint64_t> accepted;
  const auto property = [&](bool recurs, DraftMethod method) {
    SchedulerConfig config{.num_blocks = pick(1, 14),
                           .cache = layout_of(pick(1, 4), random_windows()),
                           .max_sequences = pick(0, 5) > 0 ? pick(1, 6) : pick(16, 24),
                           .prefix_caching = pick(0, 3) > 0,
                           .hash = pick(0, 1) ? weak_hash : nullptr,
                           .by_priority = pick(0, 1) > 0};
    config.max_tokens = config.max_sequences + pick(0, 12);
    config.keys_per_token = pick(0, 2);
    const bool encoder = !recurs && config.num_blocks > 1 && pick(0, 4) == 0;
    if (recurs) config.cache.state_blocks = pick(1, 5);
    if (recurs && pick(0, 1) == 0) config.num_blocks *= 4;
    if (encoder) config.cache.groups = {{}, {.cross = true}};
    const bool moves = !encoder && config.prefix_caching && pick(0, 1) == 0;
    if (moves) config.host_blocks = pick(0, 1) > 0 ? pick(0, 8) : 200;
    const bool with_poison = !encoder && pick(0, 2) == 0;
    const int short_context = !encoder && pick(0, 2) == 0 ? pick(1, 15) : 0;
    if (method != DraftMethod::none) {
      config.speculation = {.method = method,
                            .max_drafts = pick(1, 6),
                            .adaptive = pick(0, 3) == 0,
                            .lookup_min = 1,
                            .lookup_max = pick(1, 3)};
      config.draft_costs = {.row = 0.1};
      if (!encoder) config.stages = pick(1, static_cast<int>(GetParam()));
    }
    Simulation simulation(config, GetParam());
    simulation.propose = [&](DraftRequest& request) {
      request.drafts = drafts_alone(request, config.cache);
      for (TokenId& draft : request.drafts) draft = pick(0, 3) > 0 ? draft : pick(-1, 5);
    };
    simulation.slow_masks = pick(0, 1) > 0;
    std::vector<Task> tasks;
    std::set<RequestId> cancelled;
    std::set<std::pair<RequestId, int>> stopped;  // As by a stop string.
    for (int turn = pick(1, 50); turn > 0; --turn) {
      const int action = pick(0, 15);
      if (action < 4) {
        tasks.push_back(random_task(tasks.size(), config, encoder, short_context));
        Task& task = tasks.back();
        if (tasks.size() > 1 && pick(0, 2) == 0) task.group = tasks.end()[-2].group_id();
        if (with_poison && action == 0) task.prompt[pick(0, task.prompt_length() - 1)] = kPoison;
        add(simulation, task);
      } else if (action == 4 && !tasks.empty()) {
        const RequestId id = pick(0, static_cast<int>(tasks.size()) - 1);
        simulation.scheduler.finish(id);
        cancelled.insert(id);
      } else if (const auto& begun = simulation.answers; action == 5 && !begun.empty()) {
        const auto key =
            std::next(begun.begin(), pick(1, static_cast<int>(begun.size())) - 1)->first;
        simulation.scheduler.finish(key.first, key.second);
        stopped.insert(key);
      } else if (action == 6 && !tasks.empty()) {
        simulation.scheduler.set_paused(pick(0, static_cast<int>(tasks.size()) - 1),
                                        pick(0, 2) > 0);
      } else if (action == 7 && !simulation.late_masks.empty()) {
        simulation.compute_mask();
      } else if (action == 8 && moves) {
        imports += simulation.export_and_import(random_task(0, config, false, short_context));
      } else if (simulation.scheduler.has_work()) {
        simulation.step();
      }
    }
    for (const Task& task : tasks) simulation.scheduler.set_paused(task.id, false);
    simulation.finish_all();

    for (const Task& task : tasks) {
      if (simulation.poisoned.contains(task.id)) continue;
      for (int choice = 0; choice < task.sampling.n; ++choice) {
        const std::vector<TokenId>& answer = simulation.answers[{task.id, choice}];
        std::vector<TokenId> expected = answer_alone(task, choice, config.cache);
        const bool cut = cancelled.contains(task.id) || stopped.contains({task.id, choice});
        if (cut) expected.resize(std::min(expected.size(), answer.size()));
        RC_ASSERT(answer == expected);
        RC_ASSERT(cut || simulation.finished.contains({task.id, choice}));
      }
      if (task.sampling.prompt_logprobs && !cancelled.contains(task.id)) {
        RC_ASSERT(simulation.scored[task.id] ==
                  std::vector(task.prompt.begin() + 1, task.prompt.end()));
      }
    }
    const SchedulerFigures figures = simulation.scheduler.figures();
    RC_ASSERT(figures.used_blocks == 0);
    RC_ASSERT(figures.waiting_tokens == 0U);
    RC_ASSERT(figures.cached_blocks + figures.free_blocks == config.num_blocks);
    RC_ASSERT(config.prefix_caching || figures.free_blocks == config.num_blocks);
    preemptions += figures.preemptions;
    host_hits += figures.host_hits;
    hits += figures.prefix_hits;
    if (config.cache.decoder_groups() > 1) mixed_hits += figures.prefix_hits;
    if (recurs) state_hits += figures.prefix_hits;
    accepted[{recurs, method}] += figures.accepted_tokens;
    failures += simulation.failed.size();
    if (!recurs) return;

    // The figures leave out one state, so only a request that fills the pool shows such a leak.
    const int slots =
        config.cache.longest(int64_t{config.num_blocks} * config.cache.decoder_groups());
    add(simulation, task_of(tasks.size() + 1, std::min(slots, 300), 1));
    simulation.finish_all();
  };
  for (const bool recurs : {false, true}) {
    for (const auto method : {DraftMethod::none, DraftMethod::ngram, DraftMethod::draft_model}) {
      expect_property([&] { property(recurs, method); });
      EXPECT_EQ((accepted[{recurs, method}] > 0), method != DraftMethod::none);
    }
  }
  EXPECT_GT(state_hits, 0);
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(hits, 0);
  EXPECT_GT(mixed_hits, 0);
  EXPECT_GT(host_hits, 0);
  EXPECT_GT(imports, 0);
  EXPECT_GT(failures, 0);
}

TEST_P(Scheduling, HostMemoryKeepsTheLatestEvictionsAndLosesTailsFirst) {
  SchedulerConfig config = kRoomy;
  config.num_blocks = 5;
  config.host_blocks = 6;
  Simulation simulation(config, GetParam());
  const auto run = [&](RequestId id, RequestId like) {
    Task task = task_of(like, 17, 1);
    task.id = id;
    add(simulation, task);
    simulation.finish_all();
    EXPECT_EQ((simulation.answers[{id, 0}]), answer_alone(task, 0));
    return simulation.cached_tokens[id];
  };
  for (const RequestId id : {1, 2, 3}) run(id, id);
  EXPECT_EQ(simulation.scheduler.figures().host_usage, 1);
  EXPECT_EQ(simulation.scheduler.cached_tokens(task_of(1, 17, 1)), 8);
  EXPECT_EQ(run(4, 2), 16);
  EXPECT_EQ(run(5, 3), 16);
  EXPECT_EQ(simulation.scheduler.figures().host_hits, 32);
}

TEST_P(Scheduling, AHitJoinsAHeadInHostMemoryToATailThatOutlivedIt) {
  SchedulerConfig config = kRoomy;
  config.cache = layout_of(4, {4});
  config.num_blocks = 12;
  config.host_blocks = 20;
  Simulation simulation(config, GetParam());
  Task first = task_of(1, 9, 50);
  add(simulation, first);
  simulation.finish_all();
  Task second = task_of(2, 0, 3);
  second.prompt = first.prompt;
  std::ranges::copy(std::span(simulation.answers[{1, 0}]).first(24),
                    std::back_inserter(second.prompt));
  add(simulation, second);
  simulation.finish_all();
  EXPECT_EQ(simulation.cached_tokens[2], 32);
  EXPECT_EQ((simulation.answers[{2, 0}]), answer_alone(second, 0, config.cache));
  EXPECT_GT(simulation.scheduler.figures().restored_blocks, 0);
  EXPECT_LT(simulation.scheduler.figures().restored_blocks, 8);
}

TEST_P(Scheduling, APromptThatSpoilsItsBlocksFailsAlone) {
  Task poisoned = task_of(1, 70, 3);
  Task sound = poisoned;
  sound.id = 2;
  sound.prompt.resize(14);
  poisoned.prompt[15] = kPoison;
  for (const bool cancels : {false, true}) {
    for (int steps = 0; steps < 7; ++steps) {
      Simulation simulation(kRoomy, GetParam());
      add(simulation, poisoned);
      for (int step = 0; step < steps && simulation.scheduler.has_work(); ++step) simulation.step();
      if (!simulation.failed.empty()) {
        EXPECT_EQ(simulation.scheduler.cached_tokens(sound), 0);
        EXPECT_EQ(simulation.scheduler.figures().cached_blocks, 0);
      }
      if (cancels) simulation.scheduler.finish(1);
      add(simulation, sound);
      simulation.finish_all();
      EXPECT_EQ((simulation.answers[{2, 0}]), answer_alone(sound, 0));
      EXPECT_TRUE(cancels || simulation.failed.contains(1));
      EXPECT_EQ(simulation.scheduler.figures().used_blocks, 0);
    }
  }
}

TEST_P(Scheduling, AnswersGoOnEveryStepWhileALongPromptIsRead) {
  Simulation simulation(kRoomy, GetParam());
  add(simulation, task_of(1, 2, 40));
  simulation.step();
  Task urgent = task_of(2, 150, 1);
  urgent.priority = -1;
  add(simulation, urgent);
  for (size_t steps = 2; !simulation.finished.contains({2, 0}); ++steps) {
    simulation.step();
    ASSERT_EQ((simulation.answers[{1, 0}].size()), steps);
  }
}

TEST_P(Scheduling, LowerPriorityRunsFirst) {
  SchedulerConfig config = kRoomy;
  config.max_sequences = 1;
  Simulation simulation(config, GetParam());
  Task urgent = task_of(2, 3, 2);
  urgent.priority = -1;
  add(simulation, task_of(1, 3, 2));
  add(simulation, urgent);
  EXPECT_EQ(simulation.step().tokens, urgent.prompt);
}

/// How many steps it takes until the request's first choice has finished.
int steps_for(Simulation& simulation, const Task& task) {
  add(simulation, task);
  int steps = 0;
  for (; !simulation.finished.contains({task.id, 0}); ++steps) simulation.step();
  return steps;
}

void run_steps(Simulation& simulation, int count) {
  for (int step = 0; step < count; ++step) simulation.step();
}

TEST_P(Scheduling, ManyChoicesLeaveASeatToANewcomerWhateverPriorityTheyClaim) {
  Simulation simulation(kRoomy, GetParam());
  Task many = task_of(1, 3, 12);
  many.sampling.n = 12;
  many.priority = -5;
  add(simulation, many);
  run_steps(simulation, 4);
  EXPECT_LE(steps_for(simulation, task_of(2, 3, 2)), 3 + GetParam());
  simulation.finish_all();
  EXPECT_EQ(simulation.scheduler.figures().preemptions, 0);  // Giving up a seat loses no work.
  for (int choice = 0; choice < 12; ++choice) {
    EXPECT_EQ((simulation.answers[{1, choice}]), answer_alone(many, choice));
  }
}

TEST_P(Scheduling, ManyPromptsOfOneClientLeaveANewcomerASeatAndBlocks) {
  SchedulerConfig config = kRoomy;
  config.num_blocks = 24;
  for (int later = 3; later < 40; ++later) {
    Simulation simulation(config, GetParam());
    for (RequestId id = 1; id <= 30; ++id) {
      Task one = task_of(id, 5, 30);
      one.group = 1;
      add(simulation, one);
    }
    run_steps(simulation, later);
    EXPECT_LE(steps_for(simulation, task_of(31, 3, 2)), 4 + 2 * GetParam()) << later;
  }
}

TEST_P(Scheduling, OrdinaryRequestsRunTheirChoicesTogetherInATightPool) {
  Simulation simulation({.num_blocks = 200,
                         .cache = layout_of(4),
                         .max_sequences = 32,
                         .max_tokens = 64,
                         .prefix_caching = false},
                        GetParam());
  for (RequestId id = 1; id <= 32; ++id) {
    Task task = task_of(id, 49, 8);
    task.sampling.n = 4;
    add(simulation, task);
  }
  int steps = 0;
  for (; simulation.scheduler.has_work(); ++steps) simulation.step();
  EXPECT_EQ(simulation.scheduler.figures().preemptions, 0);
  EXPECT_LE(steps, 1.4 * 32 * (49 + 4 * 8) / 64);  // Of what full steps would take.
}

TEST_P(Scheduling, APriorityDisplacesRunningWorkOnlyUnderThatPolicy) {
  for (const bool by_priority : {false, true}) {
    SchedulerConfig config = kRoomy;
    config.max_sequences = 1;
    config.by_priority = by_priority;
    Simulation simulation(config, GetParam());
    const Task first = task_of(1, 3, 30);
    add(simulation, first);
    run_steps(simulation, 2);
    Task urgent = task_of(2, 3, 2);
    urgent.priority = -1;
    steps_for(simulation, urgent);
    EXPECT_EQ(simulation.finished.contains({1, 0}), !by_priority);
    simulation.finish_all();
    EXPECT_EQ((simulation.answers[{1, 0}]), answer_alone(first, 0));
  }
}

TEST_P(Scheduling, AClaimedPriorityTakesNoBlocksFromAnEarlierRequest) {
  SchedulerConfig config = kRoomy;
  config.num_blocks = 10;
  Simulation simulation(config, GetParam());
  add(simulation, task_of(1, 3, 30));
  simulation.step();
  Task urgent = task_of(2, 3, 30);
  urgent.priority = -1;
  add(simulation, urgent);
  while (simulation.finished.empty()) simulation.step();
  EXPECT_GT(simulation.scheduler.figures().preemptions, 0);
  EXPECT_TRUE(simulation.finished.contains({1, 0}));
}

TEST_P(Scheduling, AShortPromptSharesTheStepWithLongOnesThatCameBefore) {
  SchedulerConfig config = kRoomy;
  config.num_blocks = 500;
  Simulation simulation(config, GetParam());
  add(simulation, task_of(1, 600, 1));
  add(simulation, task_of(2, 600, 1));
  simulation.step();
  EXPECT_LE(steps_for(simulation, task_of(3, 3, 1)), GetParam());
  EXPECT_LE(steps_for(simulation, task_of(4, 80, 1)), 80 / 7 + GetParam());
  EXPECT_FALSE(simulation.finished.contains({1, 0}));
}

TEST_P(Scheduling, ChunksShrinkAsALongPromptsAttentionGrows) {
  SchedulerConfig config{
      .num_blocks = 300, .cache = layout_of(4), .max_sequences = 8, .max_tokens = 64};
  config.keys_per_token = 100;
  Simulation simulation(config, GetParam());
  add(simulation, task_of(1, 1000, 1));
  for (int read = 0; read < 900;) {
    const auto count = static_cast<int>(simulation.step().tokens.size());
    const double cost = count * (1 + read / 100.0);
    EXPECT_LE(cost, 2 * 64 + 10);
    EXPECT_TRUE(count == 64 || cost > 64) << read;
    read += count;
  }
}

TEST_P(Scheduling, PromptsThatAreAlikeStillFindTheirPrefixCached) {
  Simulation simulation(kRoomy, GetParam());
  Task task = task_of(1, 100, 1);
  for (; task.id <= 3; ++task.id) add(simulation, task);
  simulation.finish_all();
  // Less what was in flight when each began.
  EXPECT_GE(simulation.cached_tokens[2], 96 - 16 * GetParam());
  EXPECT_GE(simulation.cached_tokens[3], 96 - 16 * GetParam());
}

TEST_P(Scheduling, APausedRequestStandsStillAndIsTheFirstToLoseItsBlocks) {
  SchedulerConfig config = kRoomy;
  config.num_blocks = 12;
  Simulation simulation(config, GetParam());
  const Task unread = task_of(1, 20, 10);
  add(simulation, unread);
  run_steps(simulation, 3);
  simulation.scheduler.set_paused(1, true);
  simulation.finish_all();
  const size_t generated = simulation.answers[{1, 0}].size();
  EXPECT_LT(generated, 5);
  EXPECT_EQ(steps_for(simulation, task_of(2, 3, 40)), 40);
  EXPECT_EQ(simulation.scheduler.figures().preemptions, 1);
  EXPECT_EQ((simulation.answers[{1, 0}].size()), generated);
  EXPECT_EQ(simulation.scheduler.figures().waiting, 0);  // Or it would fill the queue.
  simulation.scheduler.set_paused(1, false);
  simulation.finish_all();
  EXPECT_EQ((simulation.answers[{1, 0}]), answer_alone(unread, 0));
}

TEST_P(Scheduling, AMaskThatIsLateDelaysOnlyItsOwnRequest) {
  Simulation simulation(kRoomy, GetParam());
  simulation.slow_masks = true;
  Task constrained = task_of(1, 3, 5);
  constrained.vocab_size = 5;
  constrained.grammar = std::make_shared<NoRepeats>();
  add(simulation, constrained);
  EXPECT_EQ(steps_for(simulation, task_of(2, 3, 10)), 10);
  EXPECT_TRUE((simulation.answers[{1, 0}].empty()));
  simulation.finish_all();
  EXPECT_EQ((simulation.answers[{1, 0}]), answer_alone(constrained, 0));
}

TEST(PlanningAhead, GoesOnBesideASchemaAndSlowsNobodyEvenIfAMaskIsLate) {
  for (const bool late : {false, true}) {
    Simulation simulation(kRoomy, 2);
    Task constrained = task_of(1, 3, 6);
    constrained.vocab_size = 5;
    constrained.grammar = std::make_shared<NoRepeats>();
    const Task free = task_of(2, 3, 10);
    add(simulation, constrained);
    add(simulation, free);
    simulation.slow_masks = late;
    for (int step = 1; step <= 6; ++step) {
      simulation.step();
      EXPECT_EQ(simulation.in_flight(), 1);
      EXPECT_EQ((simulation.answers[{1, 0}].size()), late ? 1 : step);
      EXPECT_EQ((simulation.answers[{2, 0}].size()), step);
    }
    simulation.finish_all();
    EXPECT_EQ((simulation.answers[{1, 0}]), answer_alone(constrained, 0));
    EXPECT_EQ((simulation.answers[{2, 0}]), answer_alone(free, 0));
  }
}

TEST_P(Scheduling, AFullHitStillComputesTheLastTokenAndSaltsKeepTenantsApart) {
  Simulation simulation(kRoomy, GetParam());
  Task task = task_of(1, 12, 1);
  for (const char* salt : {"", "", "other"}) {
    task.cache_salt = salt;
    add(simulation, task);
    simulation.finish_all();
    ++task.id;
  }
  EXPECT_EQ(simulation.cached_tokens, (std::map<RequestId, int>{{1, 0}, {2, 8}, {3, 0}}));
}

TEST_P(Scheduling, ChoicesShareThePromptsBlocks) {
  Simulation simulation(kRoomy, GetParam());
  Task task = task_of(1, 41, 3);
  task.sampling.n = 4;
  add(simulation, task);
  int most_used = 0;
  while (simulation.scheduler.has_work()) {
    simulation.step();
    most_used = std::max(most_used, simulation.scheduler.figures().used_blocks);
  }
  EXPECT_LE(most_used, 10 + 1 + 4);  // The full blocks, the last one, and a copy of it for each.
  for (int choice = 0; choice < 4; ++choice) {
    EXPECT_EQ((simulation.answers[{1, choice}]), answer_alone(task, choice));
  }
}

/// One full group and three with a window of 8, in a pool of 4 x 12 blocks of 4 tokens.
SchedulerConfig mixed_windows() {
  return {
      .num_blocks = 12, .cache = layout_of(4, {0, 8, 8, 8}), .max_sequences = 4, .max_tokens = 8};
}

TEST_P(Scheduling, LayersWithAWindowHoldOnlyThatBesideFullOnes) {
  const SchedulerConfig config = mixed_windows();
  Simulation simulation(config, GetParam());
  const Task task = task_of(1, 140, 17);  // 39 full blocks, and 3 for each window, fill the pool.
  add(simulation, task);
  simulation.finish_all();
  EXPECT_EQ((simulation.answers[{1, 0}]), answer_alone(task, 0, config.cache));
  EXPECT_EQ(simulation.scheduler.figures().preemptions, 0);
}

TEST_P(Scheduling, AHitNeedsAllOfAFullGroupButOnlyTheEndOfAWindow) {
  const SchedulerConfig config = mixed_windows();
  Simulation simulation(config, GetParam());
  Task task =
      task_of(1, 101, 1);  // It passes through 26 + 3 x 26 blocks, so early ones are evicted.
  steps_for(simulation, task);
  simulation.finish_all();
  EXPECT_GT(simulation.scheduler.figures().evictions, 0);

  Task early = task;
  early.prompt.resize(41);
  EXPECT_EQ(simulation.scheduler.cached_tokens(early), 0);
  task.id = 2;
  task.prompt.resize(110, 5);
  steps_for(simulation, task);
  EXPECT_EQ(simulation.cached_tokens[2], 100);
  EXPECT_EQ((simulation.answers[{2, 0}]), answer_alone(task, 0, config.cache));
}

TEST_P(Scheduling, ASharedPrefixOutlastsTheTailThatFollowedItInEveryGroup) {
  SchedulerConfig config = mixed_windows();
  config.num_blocks = 25;
  Simulation simulation(config, GetParam());
  Task task = task_of(1, 60, 1);
  steps_for(simulation, task);
  steps_for(simulation, task_of(2, 60, 1));  // It needs 5 of the first one's 15 blocks.
  task.prompt.resize(25);
  EXPECT_EQ(simulation.scheduler.cached_tokens(task), 24);
}

/// Blocks of 4 tokens, and a state of 5 blocks.
SchedulerConfig with_state(int num_blocks) {
  SchedulerConfig config{
      .num_blocks = num_blocks, .cache = layout_of(4), .max_sequences = 8, .max_tokens = 16};
  config.cache.state_blocks = 5;
  return config;
}

/// Runs a request alone, and returns its prefix hit.
int hit_of(Simulation& simulation, const Task& task, const SchedulerConfig& config) {
  add(simulation, task);
  simulation.finish_all();
  EXPECT_EQ((simulation.answers[{task.id, 0}]), answer_alone(task, 0, config.cache));
  return simulation.cached_tokens[task.id];
}

TEST_P(Scheduling, AStateIsKeptAtAPromptsEndWherePromptsPartAndLateInAnAnswer) {
  const SchedulerConfig config = with_state(200);
  Simulation simulation(config, GetParam());
  const Task first = task_of(1, 50, 70);
  EXPECT_EQ(hit_of(simulation, first, config), 0);
  // The tokens' blocks and two snapshots, of which the figures leave out one.
  EXPECT_EQ(simulation.scheduler.figures().cached_blocks, 119 / 4 + 5);

  Task task = first;
  task.max_tokens = 2;
  task.id = 2;
  EXPECT_EQ(hit_of(simulation, task, config), 48);

  task.id = 3;
  std::ranges::copy(simulation.answers[{1, 0}], std::back_inserter(task.prompt));
  task.prompt.resize(130, 7);
  EXPECT_EQ(hit_of(simulation, task, config), 112);

  for (const int expected : {0, 28, 28}) {
    ++task.id;
    task.prompt.resize(30);
    task.prompt.resize(45, static_cast<TokenId>(task.id));
    EXPECT_EQ(hit_of(simulation, task, config), expected);
  }
}

TEST_P(Scheduling, APromptsSnapshotOutlastsTheAnswerThatFollowedIt) {
  const SchedulerConfig config = with_state(40);
  Simulation simulation(config, GetParam());
  const Task task = task_of(1, 22, 60);
  hit_of(simulation, task, config);
  hit_of(simulation, task_of(2, 80, 1), config);  // It evicts 15 of the first one's 30 blocks.
  EXPECT_EQ(simulation.scheduler.cached_tokens(task), 20);
}

TEST_P(Scheduling, ASharedPrefixKeepsItsSnapshotInAPoolFullOfStates) {
  SchedulerConfig config = with_state(300);
  config.cache.state_blocks = 30;
  config.max_sequences = config.max_tokens = 64;
  Simulation simulation(config, GetParam());
  for (RequestId id = 1; id <= 60; ++id) {
    Task task = task_of(1, 64, 15 + static_cast<int>(id * 7 % 35));
    task.id = id;
    task.prompt.resize(74, static_cast<TokenId>(id));
    add(simulation, task);
  }
  simulation.finish_all();
  EXPECT_GE(std::ranges::count(simulation.cached_tokens | std::views::values, 64), 50);
}

TEST_P(Scheduling, ShortPromptsDoNotFlushALongOnesSnapshot) {
  SchedulerConfig config = with_state(300);
  config.cache.state_blocks = 30;
  Simulation simulation(config, GetParam());
  const Task task = task_of(1, 101, 1);
  hit_of(simulation, task, config);
  for (RequestId id = 2; id < 40; ++id) hit_of(simulation, task_of(id, 5, 1), config);
  EXPECT_EQ(simulation.scheduler.cached_tokens(task), 100);
}

TEST_P(Scheduling, ARequestThatFillsThePoolUsesUpItsSnapshot) {
  const SchedulerConfig config = with_state(16);
  Simulation simulation(config, GetParam());
  Task task = task_of(1, 22, 1);
  hit_of(simulation, task, config);
  task.id = 2;
  task.prompt.resize(62, 7);
  task.max_tokens = 3;
  EXPECT_EQ(hit_of(simulation, task, config), 20);
}

TEST_P(Scheduling, ChoicesStartFromOneStateWithoutThePrefixCache) {
  SchedulerConfig config = with_state(64);
  config.prefix_caching = false;
  Simulation simulation(config, GetParam());
  Task task = task_of(1, 42, 3);
  task.sampling.n = 4;
  add(simulation, task);
  size_t computed = 0;
  while (simulation.scheduler.has_work()) computed += simulation.step().tokens.size();
  EXPECT_EQ(computed, 41 + 4 * 3);
  for (int choice = 0; choice < 4; ++choice) {
    EXPECT_EQ((simulation.answers[{1, choice}]), answer_alone(task, choice, config.cache));
  }
}

TEST(Scheduler, PlansTheNextStepBeforeItsTokenExists) {
  Scheduler scheduler(
      {.num_blocks = 4, .cache = layout_of(4), .max_sequences = 1, .max_tokens = 8});
  scheduler.add(std::make_shared<const Task>(task_of(1, 3, 5)));
  scheduler.plan();
  EXPECT_EQ(scheduler.plan()->tokens, std::vector<int32_t>{-1});

  // Both steps still write to the block, so it stays held after a cancel until both are done.
  scheduler.finish(1);
  const std::vector<ScoredToken> chosen(1);
  EXPECT_TRUE(scheduler.commit({.chosen = chosen}).empty());
  EXPECT_EQ(scheduler.figures().used_blocks, 1);
  EXPECT_TRUE(scheduler.commit({.chosen = chosen}).empty());
  EXPECT_EQ(scheduler.figures().used_blocks, 0);
}

TEST(DrawNoise, FillsItsRangeEvenlyAlongEachOfItsKeys) {
  constexpr int kDraws = 16000;
  for (int key = 0; key < 3; ++key) {
    std::vector<int> bins(16);
    for (int i = 0; i < kDraws; ++i) {
      ++bins.at(draw_noise(key == 0 ? i : 0, key == 1 ? i : 0, key == 2 ? i : 0) >> 60);
    }
    for (const int count : bins) EXPECT_NEAR(count, 1000, 130);  // Four standard deviations.
  }
}

}  // namespace
}  // namespace lockstep
