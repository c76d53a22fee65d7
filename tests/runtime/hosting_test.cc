// What a scheduler that links the engine relies on.

#include <gmock/gmock.h>
#include <malloc.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <atomic>
#include <set>
#include <thread>

#include "tests/runtime/tiny_model.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

class Hosting : public testing::Test {
 protected:
  EngineOptions stepped(int ranks = 1) const {
    EngineOptions options = model.options(ranks);
    options.own_thread = false;
    return options;
  }

  static Request request_for(int max_tokens, int prompt_length = 37, int seed = 0) {
    return {.prompt = made_up_prompt(prompt_length, seed), .sampling = fussy_sampling(max_tokens)};
  }

  Answers alone(Request request) const {
    Engine engine(model.options());
    return answers_of(engine, std::move(request));
  }

  TinyModel model;
};

int entries_in(const char* folder) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(folder), {}));
}

TEST_F(Hosting, AHostThatStepsGetsTheSameBitsOnItsOwnThread) {
  const Answers expected = alone(request_for(9));
  Engine engine(stepped(2));
  EXPECT_FALSE(engine.step());
  Answers answers;
  Request request = request_for(9);
  request.on_output = [&, host = std::this_thread::get_id()](const Output& output) {
    EXPECT_EQ(std::this_thread::get_id(), host);
    EXPECT_THAT([&] { engine.step(); }, ThrowsMessage<Error>(HasSubstr("callback")));
    add_output(answers, output);
  };
  engine.submit(request);
  EXPECT_EQ(engine.stats().waiting, 1);
  EXPECT_EQ(engine.stats().waiting_tokens, 37);
  int steps = 1;
  while (engine.step()) ++steps;
  EXPECT_EQ(steps, 9);
  EXPECT_EQ(answers, expected);
  EXPECT_EQ(engine.stats().waiting_tokens, 0);
  EXPECT_TRUE(engine.poll().empty());
}

TEST_F(Hosting, WithoutAThreadDrainingStepsAndDestroyingCancels) {
  FinishReason reason = FinishReason::none;
  Request request = request_for(5);
  request.on_output = [&](const Output& output) { reason = output.finish_reason; };
  Engine(stepped()).submit(request);
  EXPECT_EQ(reason, FinishReason::cancelled);
  Engine engine(stepped());
  engine.submit(request);
  engine.drain();
  EXPECT_EQ(reason, FinishReason::length);
}

TEST_F(Hosting, CancellingStopsRunningAndWaitingWorkWithinAStep) {
  EngineOptions options = stepped();
  options.max_num_seqs = 1;
  Engine engine(options);
  const RequestId running = engine.submit(request_for(20));
  const RequestId waiting = engine.submit(request_for(20));
  ASSERT_TRUE(engine.step());
  ASSERT_EQ(engine.poll(running).size(), 1);
  ASSERT_GT(engine.stats().used_blocks, 0);
  engine.cancel(running);
  engine.cancel(waiting);
  EXPECT_FALSE(engine.step());
  EXPECT_EQ(engine.stats().used_blocks, 0);
  const std::vector<Output> rest = engine.poll();
  ASSERT_EQ(rest.size(), 2);
  for (const Output& output : rest) {
    EXPECT_EQ(output.finish_reason, FinishReason::cancelled);
    EXPECT_TRUE(output.tokens.empty());
  }
}

TEST_F(Hosting, AnEngineWithAThreadRefusesToBeStepped) {
  Engine engine(model.options());
  EXPECT_THAT([&] { engine.step(); }, ThrowsMessage<Error>(HasSubstr("own_thread")));
}

TEST_F(Hosting, PollingOneRequestLeavesTheOthers) {
  Engine engine(stepped());
  const RequestId first = engine.submit(request_for(3));
  const RequestId second = engine.submit(request_for(4));
  EXPECT_TRUE(engine.poll(std::chrono::milliseconds(1)).empty());
  engine.drain();
  EXPECT_THAT(
      engine.poll(second),
      testing::AllOf(testing::SizeIs(4), testing::Each(testing::Field(&Output::request, second))));
  const std::vector<Output> rest = engine.poll();
  ASSERT_EQ(rest.size(), 3);
  EXPECT_EQ(rest.back().request, first);
  EXPECT_TRUE(rest.back().last);
}

TEST_F(Hosting, PollingDoesNotWaitForARequestThatHasLeft) {
  constexpr auto kForEver = std::chrono::milliseconds::max();
  Engine engine(stepped());
  const RequestId moved = engine.submit(request_for(3));
  const RequestId finished = engine.submit(request_for(1));
  const std::jthread waiter([&] { EXPECT_TRUE(engine.poll(moved, kForEver).empty()); });
  EXPECT_TRUE(engine.extract(moved));
  engine.drain();
  EXPECT_EQ(engine.poll(finished, kForEver).size(), 1);
  EXPECT_TRUE(engine.poll(finished, kForEver).empty());
}

TEST_F(Hosting, EventsMirrorThePrefixCache) {
  std::set<uint64_t> mirror;
  int evictions = 0;
  EngineOptions options = stepped();
  options.num_blocks = 9;
  options.on_cache_events = [&](std::span<const CacheEvent> events) {
    for (const CacheEvent& event : events) {
      if (event.kind == CacheEvent::Kind::evicted) {
        EXPECT_EQ(mirror.erase(event.hash), 1);
        ++evictions;
      } else {
        EXPECT_TRUE(event.parent_hash == 0 || mirror.contains(event.parent_hash));
        EXPECT_EQ(event.tokens.size(), 16);
        EXPECT_TRUE(mirror.insert(event.hash).second);
      }
    }
  };
  Engine engine(options);
  int hits = 0;
  for (const int seed : {0, 0, 1, 0, 2, 3, 1, 3, 4, 0}) {
    Request request = request_for(2, 50, seed);
    request.cache_salt = "tenant";
    const std::vector<uint64_t> hashes = prefix_hashes(request.prompt, 16, "tenant");
    const auto known =
        std::ranges::find_if(hashes, [&](uint64_t hash) { return !mirror.contains(hash); });
    const int promised = engine.cached_tokens(request.prompt, "tenant");
    EXPECT_EQ(promised, 16 * (known - hashes.begin()));
    EXPECT_EQ(engine.cached_tokens(request.prompt), 0);
    engine.submit(request);
    while (engine.step()) {
    }
    EXPECT_EQ(engine.poll().back().cached_tokens, promised);
    EXPECT_EQ(mirror.size(), engine.stats().cached_blocks);
    hits += promised;
  }
  EXPECT_GT(hits, 0);
  EXPECT_GT(evictions, 0);
}

TEST(MixedWindows, EventsNameEachPrefixOnceAndBoundTheHit) {
  const TinyModel model(TinyModel::Kind::mixed_windows);
  std::set<uint64_t> mirror;
  EngineOptions options = model.options();
  options.own_thread = false;
  options.num_blocks = 9;
  options.on_cache_events = [&](std::span<const CacheEvent> events) {
    for (const CacheEvent& event : events) {
      const bool stored = event.kind == CacheEvent::Kind::stored;
      EXPECT_TRUE(stored ? mirror.insert(event.hash).second : mirror.erase(event.hash) == 1);
    }
  };
  Engine engine(options);
  // Runs a prompt, and gives the hit that the mirror foresaw, and the real one.
  const auto run = [&](int seed) {
    const Request request{.prompt = made_up_prompt(50, seed), .sampling = {.max_tokens = 2}};
    const std::vector<uint64_t> hashes = prefix_hashes(request.prompt, 16);
    const auto known =
        std::ranges::find_if(hashes, [&](uint64_t hash) { return !mirror.contains(hash); });
    engine.submit(request);
    while (engine.step()) {
    }
    return std::pair<int, int>(16 * (known - hashes.begin()), engine.poll().back().cached_tokens);
  };
  EXPECT_EQ(run(0), std::pair(0, 0));
  EXPECT_EQ(mirror.size(), 3);
  EXPECT_EQ(engine.stats().cached_blocks, 3);
  EXPECT_EQ(run(0), std::pair(48, 48));
  for (const int seed : {1, 0, 2, 3, 1, 3, 4, 5, 6}) {
    const auto [foreseen, hit] = run(seed);
    EXPECT_LE(hit, foreseen);
  }
  EXPECT_EQ(run(0), std::pair(0, 0));
}

TEST(Embeddings, GiveTheBitsOfTheirTokensAndHitOnlyTheirOwnCache) {
  for (const auto kind : {TinyModel::Kind::llama, TinyModel::Kind::t5}) {
    const TinyModel model(kind);
    EngineOptions options = model.options(3);
    options.max_num_batched_tokens = 24;
    Engine engine(options);
    const std::vector<TokenId> prompt = made_up_prompt(41);
    const auto cached_for = [&](const std::vector<float>& embeddings) {
      const RequestId id =
          engine.submit(Request{.sampling = fussy_sampling(1), .prompt_embeds = embeddings});
      return engine.poll(id, std::chrono::hours(1)).at(0).cached_tokens;
    };
    std::vector<float> embeddings = model.embeddings(prompt);
    const Answers expected = answers_of(engine, {.prompt = prompt, .sampling = fussy_sampling(12)});
    EXPECT_EQ(answers_of(engine, {.sampling = fussy_sampling(12), .prompt_embeds = embeddings}),
              expected);
    const bool encoder = kind == TinyModel::Kind::t5;
    EXPECT_EQ(cached_for(embeddings), encoder ? 41 : 32);
    EXPECT_EQ(engine.cached_tokens(prompt), encoder ? 41 : 32);
    embeddings[20 * TinyModel::kHidden] += 1;
    EXPECT_EQ(cached_for(embeddings), encoder ? 0 : 16);
    embeddings[0] += 1;
    EXPECT_EQ(cached_for(embeddings), 0);
  }
}

TEST_F(Hosting, BadEmbeddingsAndBadResumesAreRefused) {
  Engine engine(stepped());
  const auto refuses = [&](const Request& request, const char* words) {
    EXPECT_THAT([&] { engine.submit(request); }, ThrowsMessage<Error>(HasSubstr(words)));
  };
  refuses({.prompt_embeds = {1, 2}}, "needs 48");
  refuses({.prompt_embeds = std::vector<float>(48, NAN)}, "NaN");
  refuses({.prompt = {1}, .prompt_embeds = std::vector<float>(48)}, "only one");
  refuses({.prompt = {1}, .resume = {{.choice = 1}}}, "n is 1");
  refuses({.prompt = {1}, .resume = {{}, {}}}, "at most once");
  refuses({.prompt = {1}, .resume = {{.tokens = {199}}}}, "token id 199");
  refuses({.prompt = {1}, .sampling = {.max_tokens = 1}, .resume = {{.tokens = {1, 1}}}},
          "max_tokens of 1");
  EXPECT_FALSE(engine.step());
}

TEST_F(Hosting, ResumingAWholeAnswerOnlyEndsIt) {
  Engine engine(stepped());
  engine.submit(Request{.prompt = {1},
                        .sampling = {.n = 2, .max_tokens = 2, .stop_token_ids = {9}},
                        .resume = {{0, {4, 4}}, {1, {9}}}});
  EXPECT_FALSE(engine.step());
  const std::vector<Output> outputs = engine.poll();
  ASSERT_EQ(outputs.size(), 2);
  EXPECT_EQ(outputs[0].finish_reason, FinishReason::length);
  EXPECT_EQ(outputs[1].stop_token, 9);
  EXPECT_TRUE(outputs[1].last && outputs[0].tokens.empty() && outputs[1].tokens.empty());
}

TEST(MovingARequest, KeepsItsBitsAtAnyMomentAndOnAnyRankCount) {
  for (const auto kind : {TinyModel::Kind::llama, TinyModel::Kind::windowed,
                          TinyModel::Kind::mixed_windows, TinyModel::Kind::t5}) {
    const TinyModel model(kind);
    Request request{.prompt = made_up_prompt(37), .sampling = fussy_sampling(8)};
    request.sampling.n = 3;
    request.sampling.repetition_penalty = 1.3F;
    Engine whole(model.options());
    const Answers expected = answers_of(whole, request);

    EngineOptions options = model.options(2);
    options.own_thread = false;
    options.max_num_batched_tokens = 16;
    options.max_num_seqs = 2;
    options.enable_prefix_caching = false;
    Engine from(options);
    Engine to(model.options(3));
    for (int steps = 0;; ++steps) {
      const RequestId id = from.submit(request);
      for (int step = 0; step < steps; ++step) from.step();
      std::optional<Request> rest = from.extract(id);
      EXPECT_EQ(from.stats().used_blocks, 0);
      EXPECT_FALSE(from.step());
      Answers answers;
      for (const Output& output : from.poll()) add_output(answers, output);
      for (const auto& [choice, more] : rest ? answers_of(to, *rest) : Answers()) {
        answers[choice].insert(answers[choice].end(), more.begin(), more.end());
      }
      ASSERT_EQ(answers, expected) << "moved after " << steps << " steps";
      if (!rest) break;
    }
  }
}

TEST_F(Hosting, AMovedRequestKeepsItsCallbackAndTheSeedThatItWasGiven) {
  Request request = request_for(300);
  request.sampling.seed.reset();
  Answers answers;
  request.on_output = [&](const Output& output) { add_output(answers, output); };
  Engine from(stepped());
  const RequestId id = from.submit(request);
  from.step();
  Request rest = from.extract(id).value();
  Engine second(model.options(2));
  std::optional<Request> last = second.extract(second.submit(rest));
  Engine third(model.options(3));
  if (last) third.submit(*last);
  third.drain();

  ASSERT_TRUE(rest.sampling.seed);
  request.sampling.seed = rest.sampling.seed;
  request.on_output = {};
  EXPECT_EQ(answers, alone(request));
}

TEST_F(Hosting, EnginesShareAHostsRegistryAndLeaveIt) {
  EngineOptions options = stepped();
  options.registry = std::make_shared<prometheus::Registry>();
  const auto series = [&] {
    size_t count = 0;
    for (const auto& family : options.registry->Collect()) count += family.metric.size();
    return count;
  };
  options.metrics_labels = {{"engine", "a"}};
  {
    const Engine first(options);
    const size_t each = series();
    EXPECT_GT(each, 20);
    EXPECT_THAT([&] { Engine twin(options); }, ThrowsMessage<Error>(HasSubstr("metrics_labels")));
    options.metrics_labels = {{"no good", "b"}};
    EXPECT_THAT([&] { Engine bad(options); }, ThrowsMessage<Error>(HasSubstr("label's name")));
    options.metrics_labels = {{"engine", "b"}};
    const Engine second(options);
    EXPECT_EQ(series(), 2 * each);
    EXPECT_THAT(second.metrics(),
                testing::AllOf(HasSubstr(R"(engine="b")"), Not(HasSubstr(R"(engine="a")"))));
  }
  EXPECT_EQ(series(), 0);
}

TEST_F(Hosting, AHundredEnginesLeaveNothingBehind) {
  EngineOptions options = model.options(2);
  options.threads = 2;
  const auto live_once = [&] {
    Engine engine(options);
    answers_of(engine, request_for(2));
    engine.submit(request_for(900));
  };
  const auto heap_bytes = [] {
    return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  for (int warm = 0; warm < 5; ++warm) live_once();
  const int threads = entries_in("/proc/self/task");
  const int descriptors = entries_in("/proc/self/fd");
  const int64_t heap = heap_bytes();
  for (int count = 0; count < 100; ++count) live_once();
  // A joined thread may stay listed for a moment.
  for (int tries = 0; tries < 6000 && entries_in("/proc/self/task") > threads; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_LE(entries_in("/proc/self/task"), threads);
  EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
  // The allocator's own caches and arenas count as in use.
  EXPECT_LT(heap_bytes() - heap, 64 << 10);
}

TEST_F(Hosting, ManyThreadsSubmitCancelAndMoveBetweenTwoEngines) {
  const Answer expected = alone(request_for(20)).at(0);
  EngineOptions small = model.options(2);
  small.num_blocks = 12;
  Engine first(small);
  Engine second(model.options());
  std::atomic<int> ended = 0;
  constexpr int kThreads = 6;
  constexpr int kEach = 20;
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&] {
      for (int turn = 0; turn < kEach; ++turn) {
        Request request = request_for(20);
        request.on_output = [&, answers = std::make_shared<Answers>()](const Output& output) {
          add_output(*answers, output);
          const Answer& so_far = (*answers)[0];
          EXPECT_TRUE(std::equal(so_far.begin(), so_far.end(), expected.begin()));
          EXPECT_TRUE(output.finish_reason != FinishReason::length || so_far == expected);
          ended += output.last;
        };
        const RequestId id = first.submit(request);
        EXPECT_LE(first.cached_tokens(request.prompt), 32);
        EXPECT_THAT(first.metrics(), HasSubstr("num_requests_running"));
        EXPECT_EQ(first.stats().failure, "");
        if (turn % 3 == 0) first.cancel(id);
        if (turn % 3 != 1) continue;
        if (std::optional<Request> rest = first.extract(id)) second.submit(std::move(*rest));
      }
    });
  }
  threads.clear();
  first.drain();
  second.drain();
  EXPECT_EQ(ended, kThreads * kEach);
  EXPECT_EQ(first.stats().used_blocks + second.stats().used_blocks, 0);
}

}  // namespace
}  // namespace lockstep
