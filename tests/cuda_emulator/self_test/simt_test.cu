// Small kernels, each with one fault that the emulator must find, or one behaviour that it must
// show.

#include <algorithm>
#include <cmath>

#include "kernels/cuda/handover.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "tests/cuda_emulator/self_test/probe.cuh"
#include "tests/cuda_emulator/self_test/ptx_probes.h"
#include "tests/cuda_emulator/self_test/support.h"

namespace lockstep::cuda {
namespace {

struct Words {
  alignas(16) int at[128];
  int* other;
};

using Kernel = void (*)(Words*);

const LaunchShape kTwoWarps = {.grid = dim3(1), .threads = 64, .shared_bytes = 1024};

int* shared_words() { return reinterpret_cast<int*>(shared_memory()); }

std::string here(int line) { return "simt_test.cu:" + std::to_string(line); }

void expect_fault(Kernel kernel, std::initializer_list<std::string> words, int* other = nullptr) {
  for (const char* order : {"forward", "reverse"}) {
    const ScopedVariable variable("LOCKSTEP_EMULATOR_ORDER", order);
    expect_report([&] { run_probe(kernel, kTwoWarps, {.other = other}); }, words);
  }
}

TEST(Simt, BlocksWarpsAndLanesRunInEitherOrder) {
  const Kernel take_turn = [](Words* words) {
    words->at[1 + blockIdx.y * 40 + threadIdx.x] = atomicAdd(&words->at[0], 1);
  };
  for (const bool reverse : {false, true}) {
    const ScopedVariable order("LOCKSTEP_EMULATOR_ORDER", reverse ? "reverse" : "forward");
    const Words words = run_probe(take_turn, {.grid = dim3(1, 3), .threads = 40});
    for (int i = 0; i < 120; ++i) EXPECT_EQ(words.at[1 + i], reverse ? 119 - i : i);
  }
}

TEST(Simt, BarriersOrderSharedMemoryAndCountVotes) {
  const Kernel mirror = [](Words* words) {
    shared_words()[threadIdx.x] = static_cast<int>(threadIdx.x);
    const int odd = __syncthreads_count(threadIdx.x % 2 == 1);
    words->at[threadIdx.x] = shared_words()[63 - threadIdx.x] + odd;
  };
  const Words words = run_probe(mirror, kTwoWarps);
  for (int i = 0; i < 64; ++i) EXPECT_EQ(words.at[i], 63 - i + 32);
}

TEST(Simt, ShufflesAndVotesFollowTheManual) {
  LaneProbe probe = {};
  for (uint32_t lane = 0; lane < 32; ++lane) probe.word[lane] = 0x01020300 + 31 - lane;
  probe = probe_lanes(probe);
  for (uint32_t lane = 0; lane < 32; ++lane) {
    const uint32_t sources[] = {31 - lane, lane / 4 * 4 + 1, lane ^ 9,
                                lane % 8 < 3 ? lane : lane - 3, lane % 8 > 4 ? lane : lane + 3};
    for (int i = 0; i < 5; ++i) EXPECT_EQ(probe.results[lane][i], probe.word[sources[i]]) << i;
    EXPECT_EQ(probe.results[lane][5], 0x55555555U);
    EXPECT_EQ(probe.results[lane][6], 1U);
    EXPECT_EQ(probe.results[lane][7], 0xFE030002U | (0xFF - (31 - lane)) << 8);
  }
}

TEST(Simt, FreshMemoryIsNan) {
  const auto fresh = allocate_on_device<int>(size_t{100} << 20);
  const Kernel read = [](Words* words) {
    words->at[0] = words->other[(100 << 20) - 1];
    words->at[1] = shared_words()[9];
  };
  const Words words =
      run_probe(read, {.grid = dim3(1), .threads = 1, .shared_bytes = 64}, {.other = fresh.get()});
  EXPECT_TRUE(std::isnan(__int_as_float(words.at[0])));
  EXPECT_TRUE(std::isnan(__int_as_float(words.at[1])));
}

TEST(Simt, ACopyLandsOnlyAtTheWaitForItsGroup) {
  const Kernel peek = [](Words* words) {
    shared_words()[4] = 7;
    for (int group = 0; group < 2; ++group) {
      ptx::copy_async(shared_words() + 4 * group, words->at, true);
      ptx::commit_copies();
    }
    ptx::wait_copies<1>();
    words->at[8] = shared_words()[0];
    words->at[9] = shared_words()[4];
  };
  const Words words = run_probe(peek, {.grid = dim3(1), .threads = 1, .shared_bytes = 32}, {{42}});
  EXPECT_EQ(words.at[8], 42);
  EXPECT_TRUE(std::isnan(__int_as_float(words.at[9])));
}

TEST(Simt, ADivergentBarrierIsReportedWithItsLine) {
  const Kernel early_return = [](Words*) {
    if (threadIdx.x != 40) __syncthreads();
  };
  expect_fault(early_return, {"divergent barrier", here(__LINE__ - 2), "thread 40 has returned"});

  const Kernel two_barriers = [](Words* words) {
    if (threadIdx.x < 32) return __syncthreads();
    words->at[threadIdx.x] = __syncthreads_or(1);
  };
  expect_fault(two_barriers, {"divergent barrier", here(__LINE__ - 3), here(__LINE__ - 2)});
}

TEST(Simt, ADivergentShuffleIsReportedWithItsLine) {
  const Kernel half_warp = [](Words* words) {
    if (threadIdx.x % 32 < 16) words->at[threadIdx.x] = __shfl_xor_sync(0xFFFFFFFF, 1, 1);
    __syncthreads();
  };
  expect_fault(half_warp, {"divergent warp", here(__LINE__ - 3)});
}

TEST(Simt, ARaceIsFoundEvenIfTheOutputIsRight) {
  const Kernel rewrite = [](Words* words) {
    shared_words()[threadIdx.x] = 1;
    __syncthreads();
    words->at[threadIdx.x] = shared_words()[63 - threadIdx.x];
    __syncwarp();
    shared_words()[threadIdx.x] = 1;
  };
  expect_fault(rewrite, {"race at offset"});

  const Kernel neighbours = [](Words* words) {
    shared_words()[threadIdx.x] = 1;
    words->at[threadIdx.x] = shared_words()[threadIdx.x ^ 1];
  };
  expect_fault(neighbours, {"race at offset"});
}

TEST(Simt, ARaceInGlobalMemoryIsFound) {
  const Kernel same_word = [](Words* words) { words->at[0] = 1; };
  expect_fault(same_word, {"race on 4 bytes", "a write by thread"});
  expect_report([&] { run_probe(same_word, {.grid = dim3(2), .threads = 1}); },
                {"a write by another block"});
}

TEST(Simt, OnlyFencesHandDataFromBlockToBlock) {
  const LaunchShape blocks = {.grid = dim3(3), .threads = 32};
  const Kernel fenced = [](Words* words) {
    words->at[32 + 32 * blockIdx.x + threadIdx.x] = static_cast<int>(blockIdx.x) + 1;
    if (!arrives_last(reinterpret_cast<unsigned*>(words->at), 3) || threadIdx.x != 5) return;
    words->at[1] = words->at[32] + words->at[64] + words->at[96];
  };
  const Words words = run_probe(fenced, blocks);
  EXPECT_EQ(words.at[0], 0);
  EXPECT_EQ(words.at[1], 6);

  const Kernel unfenced = [](Words* words) {
    words->at[32 + 32 * blockIdx.x + threadIdx.x] = 1;
    __syncthreads();
    if (__syncthreads_or(threadIdx.x == 0 && atomicAdd(words->at, 1) == 2) == 0) return;
    if (threadIdx.x == 5) words->at[1] = words->at[64];
  };
  expect_report([&] { run_probe(unfenced, blocks); }, {"a write by another block"});
}

TEST(Simt, NeighbouringBytesAndAtomicsDoNotRace) {
  const Kernel count = [](Words* words) {
    if (threadIdx.x == 0) shared_words()[100] = 0;
    __syncthreads();
    shared_memory()[threadIdx.x] = std::byte{1};
    atomicAdd(&shared_words()[100], 1);
    __syncthreads();
    words->at[threadIdx.x] = shared_words()[100];
  };
  EXPECT_EQ(run_probe(count, kTwoWarps).at[5], 64);
}

TEST(Simt, AnAccessOutsideTheDevicesLiveMemoryFaults) {
  const Kernel read_fourth = [](Words* words) { words->at[threadIdx.x] = words->other[3]; };
  auto three = allocate_on_device<int>(3);
  int* const address = three.get();
  expect_fault(read_fourth, {"past the end of an allocation of 12 bytes"}, address);
  expect_fault(read_fourth, {"illegal read"}, address - 4);
  three.reset();
  expect_fault(read_fourth, {"freed"}, address - 1);

  std::vector<int> on_host(4);
  expect_fault(read_fourth, {"not CUDA memory"}, on_host.data());

  cudaSetDevice(1);
  const auto elsewhere = allocate_on_device<int>(4);
  cudaSetDevice(0);
  expect_fault(read_fourth, {"illegal read on device 0", "on device 1"}, elsewhere.get());
}

TEST(Simt, AnAccessPastSharedMemoryFaults) {
  expect_fault([](Words*) { shared_words()[193 + threadIdx.x] = 0; }, {"offset 1024 of 1024"});
}

TEST(Simt, AMisalignedVectorFaults) {
  expect_fault([](Words* words) { *reinterpret_cast<int4*>(&words->at[2]) = {}; },
               {"misaligned access", here(__LINE__ - 1), "multiple of 16"});
  expect_fault([](Words* words) { ptx::copy_async(shared_words(), &words->at[2], true); },
               {"not a multiple of 16", here(__LINE__ - 1)});
}

TEST(Simt, ACrashBecomesAnErrorThatLasts) {
  const Kernel divide = [](Words* words) { words->at[0] = words->at[1] / words->at[2]; };
  expect_report(
      [&] {
        EXPECT_ANY_THROW(run_probe(divide, kTwoWarps));
        EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaErrorLaunchFailure);
      },
      {"division by zero"});
}

TEST(Simt, LaunchesKeepTheHardwaresLimits) {
  const Kernel nothing = [](Words*) {};
  expect_report([&] { run_probe(nothing, {.grid = dim3(0), .threads = 1}); }, {"a grid cannot"});
  expect_report([&] { run_probe(nothing, {.grid = dim3(1, 65536), .threads = 1}); },
                {"a grid cannot"});
  expect_report([&] { run_probe(nothing, {.grid = dim3(1), .threads = 1025}); },
                {"a block cannot"});

  const LaunchShape large = {.grid = dim3(1), .threads = 1, .shared_bytes = 100 << 10};
  run_probe(nothing, large);
  expect_report(
      [&] {
        cudaDeviceReset();
        Words* words = nullptr;
        void* arguments[] = {static_cast<void*>(&words)};
        cudaLaunchKernel(reinterpret_cast<const void*>(nothing), 1, 1, arguments, 50 << 10,
                         nullptr);
      },
      {"opt in"});
  const ScopedVariable smaller_chip("LOCKSTEP_EMULATOR_ARCH", "86");
  expect_report([&] { run_probe(nothing, large); }, {"sm_86 gives a block 101376 bytes"});
}

}  // namespace
}  // namespace lockstep::cuda
