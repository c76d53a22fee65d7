// What a host sees when a rank of its own process hangs.

#include <gtest/gtest.h>
#include <lockstep/doctor.h>
#include <lockstep/engine.h>
#include <lockstep/runner.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "tests/runtime/tiny_model.h"
#include "tests/support/emulated_module.h"

// An engine with a stuck thread is left behind on purpose.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer looks for this name.
extern "C" LOCKSTEP_API int __lsan_is_turned_off() { return 1; }

namespace lockstep {
namespace {

using namespace std::chrono_literals;

template <typename Condition>
void wait_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + 120s;
  while (!holds()) {
    ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    std::this_thread::sleep_for(5ms);
  }
}

std::string first_line(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// 0 if there is none.
pid_t thread_named(const std::string& name) {
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    if (first_line(task.path() / "comm") == name) return std::stoi(task.path().filename());
  }
  return 0;
}

class Hang : public testing::Test {
 protected:
  Hang() {
    options.threads = 1;
    options.step_timeout = 1;
    options.on_failure = [this](std::string_view reason) {
      failure.set_value(std::string(reason));
    };
    options.log = [this](LogLevel, std::string_view) { ++calls; };
    options.on_cache_events = [this](auto) { ++calls; };
  }
  ~Hang() override { wake(); }

  /// Holds a thread in a signal handler. It must be asleep, so that it holds no lock.
  static void freeze(const std::string& name) {
    std::signal(SIGUSR2, [](int) {
      for (++frozen; holding;) usleep(5000);
      --frozen;
    });
    holding = true;
    const int before = frozen;
    wait_until([&] { return thread_named(name) != 0; });
    const pid_t thread = thread_named(name);
    const std::string status = "/proc/self/task/" + std::to_string(thread) + "/stat";
    wait_until([&] { return first_line(status).find(") S ") != std::string::npos; });
    tgkill(getpid(), thread, SIGUSR2);
    wait_until([&] { return frozen > before; });
  }

  /// Lets the threads go, and waits for them to end.
  static void wake() {
    holding = false;
    wait_until([] { return thread_named("lockstep-r0") + thread_named("lockstep-r1") == 0; });
  }

  static std::string error_of(const std::function<void()>& call) {
    try {
      call();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  }

  static Request request() { return {.prompt = {1, 2, 3}, .sampling = {.max_tokens = 1}}; }

  /// The engine must not fail before the test has frozen its second thread.
  static constexpr double kTimeForSecondFreeze = 5;

  static inline std::atomic<bool> holding = false;
  static inline std::atomic<int> frozen = 0;
  std::promise<std::string> failure;
  std::atomic<int> calls = 0;
  TinyModel model;
  EngineOptions options = model.options(2);
};

#define EXPECT_SAYS(text, words) EXPECT_NE((text).find(words), std::string::npos)

TEST_F(Hang, OfAnotherRankEndsTheRequestsAndTheHostStartsAfresh) {
  {
    Engine engine(options);
    freeze("lockstep-r1");
    const Output last = engine.poll(engine.submit(request()), 120s).at(0);
    EXPECT_EQ(last.finish_reason, FinishReason::error);
    EXPECT_TRUE(last.error.starts_with("rank 1 ")) << last.error;
    EXPECT_EQ(failure.get_future().get(), last.error);
    EXPECT_EQ(engine.stats().failure, last.error);
    EXPECT_SAYS(error_of([&] { engine.submit(request()); }), last.error);
    engine.drain();
  }
  EXPECT_EQ(frozen, 1);
  options.step_timeout = 0;
  Engine next(options);
  EXPECT_EQ(next.poll(next.submit(request()), 120s).at(0).tokens.size(), 1U);
}

TEST_F(Hang, OfTheEnginesOwnThreadHoldsUpNoCall) {
  options.step_timeout = kTimeForSecondFreeze;
  {
    Engine engine(options);
    freeze("lockstep-r1");
    const RequestId id = engine.submit(request());
    wait_until([&] { return engine.stats().running == 1; });
    freeze("lockstep-r0");
    EXPECT_SAYS(error_of([&] { engine.extract(id); }), "--step-timeout is 5 s");
    EXPECT_EQ(engine.poll(id, 120s).at(0).finish_reason, FinishReason::error);
    engine.drain();
  }
  EXPECT_EQ(frozen, 2);
  const int calls_before = calls;
  wake();
  EXPECT_EQ(calls, calls_before);
}

TEST_F(Hang, OfAHostsThreadInStepHoldsUpNoOther) {
  options.step_timeout = kTimeForSecondFreeze;
  options.own_thread = false;
  Engine engine(options);
  freeze("lockstep-r1");
  const RequestId id = engine.submit(request());
  auto stepping = std::async(std::launch::async, [&] {
    pthread_setname_np(pthread_self(), "stepper");
    return error_of([&] { engine.step(); });
  });
  wait_until([&] { return engine.stats().running == 1; });
  freeze("stepper");
  EXPECT_SAYS(error_of([&] { engine.step(); }), "--step-timeout is 5 s");
  engine.drain();
  EXPECT_EQ(engine.poll(id).at(0).error, failure.get_future().get());
  wake();
  EXPECT_SAYS(stepping.get(), "--step-timeout is 5 s");
}

TEST_F(Hang, EndsTheRequestsEvenIfTheHostsSinksThrow) {
  options.log = [](LogLevel level, std::string_view) {
    if (level == LogLevel::error) throw std::runtime_error("no");
  };
  options.on_failure = [](std::string_view) { throw std::runtime_error("no"); };
  Engine engine(options);
  freeze("lockstep-r1");
  EXPECT_SAYS(engine.poll(engine.submit(request()), 120s).at(0).error, "rank 1 ");
}

TEST_F(Hang, FailsARunnersCall) {
  Runner runner(options);
  freeze("lockstep-r1");
  const std::vector<Chunk> chunks = {{.input = {.tokens = {1}}, .blocks = {0}}};
  EXPECT_SAYS(error_of([&] { runner.run(chunks); }), "rank 1 ");
  EXPECT_SAYS(failure.get_future().get(), "rank 1 ");
}

TEST_F(Hang, OfAGpusCollectiveEndsADiagnosis) {
  if (!use_emulated_module()) GTEST_SKIP() << "the emulated CUDA module is not built";
  setenv("LOCKSTEP_EMULATOR_NCCL_FAILURE", "1:2", 1);
  setenv("LOCKSTEP_EMULATOR_NCCL_SILENT", "1", 1);
  options.device = "cuda";
  options.step_timeout = 3;
  const std::string error = error_of([&] { diagnose(options); });
  wake();
  unsetenv("LOCKSTEP_CUDA_MODULE");
  unsetenv("LOCKSTEP_EMULATOR_NCCL_FAILURE");
  unsetenv("LOCKSTEP_EMULATOR_NCCL_SILENT");
  EXPECT_SAYS(error, "--step-timeout is 3 s");
  EXPECT_TRUE(error.starts_with("rank 0 and rank 1 cannot finish a step")) << error;
}

TEST_F(Hang, DoesNotHoldUpTheEndOfAnIdleEngine) {
  {
    const Engine engine(options);
    freeze("lockstep-r1");
  }
  EXPECT_EQ(frozen, 1);
}

TEST_F(Hang, ASlowCallbackIsNone) {
  Engine engine(options);
  Request slow = request();
  slow.on_output = [](const Output&) { std::this_thread::sleep_for(1500ms); };
  engine.submit(std::move(slow));
  engine.drain();
  EXPECT_EQ(engine.stats().failure, "");
}

}  // namespace
}  // namespace lockstep
