// What the operator suite cannot see through `Backend`: threads, memory and the plan of attention.

#include <gtest/gtest.h>
#include <lockstep/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "kernels/cpu/attention_plan.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/thread_pool.h"

namespace lockstep::cpu {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(7);
  std::vector<std::atomic<int>> busy(pool.size());
  for (int round = 0; round < 5000; ++round) {
    std::vector<int> runs(round % 23);
    pool.run(static_cast<int>(runs.size()), [&](int task, int thread) {
      EXPECT_EQ(busy.at(thread)++, 0);
      ++runs.at(task);
      --busy.at(thread);
    });
    ASSERT_EQ(runs, std::vector(runs.size(), 1));
  }
}

TEST(ThreadPool, WakesEverySleeper) {
  ThreadPool pool(4);
  for (int round = 0; round < 5; ++round) {
    std::this_thread::sleep_for(10ms);
    std::latch all(pool.size());
    std::atomic<int> finished = 0;
    pool.run(pool.size(), [&](int /*task*/, int thread) {
      all.arrive_and_wait();
      if (thread != 0) std::this_thread::sleep_for(10ms);  // So the caller falls asleep too.
      ++finished;
    });
    EXPECT_EQ(finished, pool.size());
  }
}

TEST(ThreadPool, UsesNoProcessorTimeWhileIdle) {
  ThreadPool pool(4);
  pool.run(4, [](int, int) {});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(500ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);
}

TEST(ThreadPool, RethrowsInTheCallerAndGoesOn) {
  ThreadPool pool(3);
  EXPECT_THROW(pool.run(8, [](int, int) { throw std::runtime_error("no"); }), std::runtime_error);
  std::atomic<int> sum = 0;
  pool.run(8, [&](int task, int) { sum += task; });
  EXPECT_EQ(sum, 28);
}

TEST(Memory, CacheIsResidentOnlyWhereItIsUsed) {
  constexpr size_t kBytes = size_t{9} << 30;
  const Buffer cache = allocate(kBytes, Memory::cache);
  cache[0] = cache[kBytes - 1] = std::byte{1};
  std::vector<unsigned char> pages(kBytes / getpagesize());
  ASSERT_EQ(mincore(cache.get(), kBytes, pages.data()), 0);
  EXPECT_EQ(std::count(pages.begin(), pages.end(), 1), 2);
}

TEST(Memory, TooMuchIsAnError) {
  EXPECT_THROW(allocate(size_t{1} << 60, Memory::device), Error);
  EXPECT_THROW(allocate(~size_t{0}, Memory::cache), Error);
}

TEST(Memory, SmallWeightsLieSideBySideAndOutliveTheirArena) {
  auto arena = std::make_unique<WeightArena>();
  const auto first = arena->take(1000);
  const auto second = arena->take(1000);
  arena.reset();
  EXPECT_EQ(second.get() - first.get(), 1024);
  std::fill_n(second.get(), 1000, std::byte{1});
}

class AvailableMemory : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:  8 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  const std::filesystem::path root =
      testing::TempDir() + "lockstep-host-" + std::to_string(getpid());
};

TEST_F(AvailableMemory, IsTheMachinesWithoutALimit) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(available_memory(root), 8192U);
}

TEST_F(AvailableMemory, HeedsAParentGroupAndCountsCachedFilesAsFree) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "7000\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "3000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 2300\ninactive_file 500\nactive_file 200\n");
  EXPECT_EQ(available_memory(root), 2700U);
}

TEST_F(AvailableMemory, HeedsAContainerWithTheOlderGroups) {
  write("proc/self/cgroup", "5:cpu:/outside\n4:memory:/outside\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available_memory(root), 3000U);
}

TEST_F(AvailableMemory, HeedsTheLimitPastWhichAGroupIsThrottled) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "7000\n");
  write("sys/fs/cgroup/job/step/memory.high", "max\n");
  EXPECT_EQ(available_memory(root), 7000U);
  write("sys/fs/cgroup/job/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.high", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "1000\n");
  EXPECT_EQ(available_memory(root), 4000U);
}

TEST_F(AvailableMemory, HeedsAnOlderParentGroupThatIsOutOfSight) {
  write("proc/self/cgroup", "4:memory:/pod/container\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  write("sys/fs/cgroup/memory/memory.stat", "cache 0\nhierarchical_memory_limit 6000\n");
  EXPECT_EQ(available_memory(root), 5000U);
}

TEST_F(AvailableMemory, HeedsAnOlderParentGroupInASharedTree) {
  write("proc/self/cgroup", "4:hugetlb,memory:/job/a:b\n");
  write("sys/fs/cgroup/hugetlb,memory/job/memory.limit_in_bytes", "6000\n");
  EXPECT_EQ(available_memory(root), 6000U);
  write("sys/fs/cgroup/hugetlb,memory/job/a:b/memory.limit_in_bytes", "2000\n");
  EXPECT_EQ(available_memory(root), 2000U);
}

using MappableMemory = AvailableMemory;

TEST_F(MappableMemory, HeedsAKernelThatDoesNotOvercommit) {
  write("proc/meminfo", "CommitLimit: 10 kB\nCommitted_AS: 7 kB\n");
  write("proc/sys/vm/overcommit_memory", "0\n");
  EXPECT_GT(mappable_memory(root), 10240U);
  write("proc/sys/vm/overcommit_memory", "2\n");
  EXPECT_EQ(mappable_memory(root), 3072U);
}

using DefaultThreads = AvailableMemory;

TEST_F(DefaultThreads, HeedTheSmallestQuotaAboveTheProcess) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  EXPECT_EQ(threads_for(64, 2, root), 64);
  write("sys/fs/cgroup/job/cpu.max", "650000 100000\n");
  EXPECT_EQ(threads_for(64, 1, root), 6);
  EXPECT_EQ(threads_for(64, 2, root), 3);
  EXPECT_EQ(threads_for(2, 2, root), 2);
  write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(default_threads(root), 1);
}

TEST_F(DefaultThreads, HeedAContainerWithTheOlderGroups) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/outside\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(threads_for(64, 1, root), 64);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(threads_for(64, 1, root), 4);
}

TEST_F(DefaultThreads, HeedTheOlderGroupsUnderAnyName) {
  for (const std::string listed : {"cpuacct,cpu", "cpu,cpuacct"}) {
    for (const std::string mount : {"cpuacct,cpu", "cpu,cpuacct", "cpu"}) {
      std::filesystem::remove_all(root);
      write("proc/self/cgroup", "6:cpuset:/other\n5:" + listed + ":/job\n");
      write("sys/fs/cgroup/cpuset/other/tasks", "");
      write("sys/fs/cgroup/" + mount + "/job/cpu.cfs_period_us", "100000\n");
      write("sys/fs/cgroup/" + mount + "/job/cpu.cfs_quota_us", "300000\n");
      EXPECT_EQ(threads_for(64, 1, root), 3) << listed << " at " << mount;
    }
  }
}

TEST_F(DefaultThreads, CountACoreOnceWhateverItsHardwareThreads) {
  for (int cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/topology/thread_siblings_list",
          "0-1023\n");
  }
  EXPECT_EQ(default_threads(root), 1);
}

AttentionPlan plan_decode(int keys, int window, int threads) {
  const SequenceSpan span{.query_len = 1, .key_len = keys};
  AttentionPlan plan;
  plan.build({.heads = {.query_heads = 4, .kv_heads = 1, .group = 4, .head_dim = 64},
              .batch = {.sequences = &span, .count = 1},
              .score = {.window_left = window}},
             threads);
  return plan;
}

TEST(AttentionPlan, GivesEveryThreadPartOfOneLongSequence) {
  EXPECT_GE(plan_decode(32768, -1, 16).tasks().size(), 16U);
}

TEST(AttentionPlan, CoversOnlyAWindow) {
  const AttentionPlan plan = plan_decode(32768, 99, 16);
  EXPECT_EQ(plan.tasks().size(), 1U);
  EXPECT_EQ(plan.block(0).keys, Range::between(32668, 32768));
}

// The permission lasts as long as the process, so this needs a new one.
TEST(CpuOptions, AHostWithASmallSignalStackDoesWithoutAmx) {
  if (!supported_instruction_sets().front().has_amx) GTEST_SKIP() << "this machine has no AMX";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto host = [] {
    std::vector<std::byte> memory(8192);
    const stack_t stack{.ss_sp = memory.data(), .ss_size = memory.size()};
    unsetenv("LOCKSTEP_CPU_ISA");
    make_cpu_backend({DType::float32});  // It has no use for AMX, and must not ask.
    sigaltstack(&stack, nullptr);
    std::cerr << make_cpu_backend({DType::bfloat16})->traits().description;
    try {
      make_cpu_backend({.weight_type = DType::bfloat16, .instruction_set = "amx"});
    } catch (const Error& error) {
      std::cerr << error.what();
    }
    _exit(0);
  };
  EXPECT_EXIT(host(), testing::ExitedWithCode(0), "AVX-512.*signal stack");
}

TEST(CpuOptions, BadOnesAreErrors) {
  EXPECT_THROW(make_cpu_backend({.instruction_set = "avx1024"}), Error);
  EXPECT_THROW(make_cpu_backend({.threads = 0}), Error);
  EXPECT_THROW(make_cpu_backend({.weight_type = DType::int32}), Error);
}

}  // namespace
}  // namespace lockstep::cpu
