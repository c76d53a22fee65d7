// The stand-in for NCCL among threads. tests/runtime/test_doctor.py runs it among processes.

#include <nccl.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

#include "tests/cuda_emulator/self_test/support.h"

namespace lockstep::cuda {
namespace {

/// More than one piece of a channel.
constexpr size_t kCount = 100'000;

struct Rank {
  int index = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  float* data = nullptr;

  ncclResult_t all_reduce(size_t count = kCount) const {
    return ncclAllReduce(data, data, count, ncclFloat32, ncclSum, comm, stream);
  }
  std::vector<float> values() const {
    std::vector<float> values(kCount);
    cudaMemcpyAsync(values.data(), data, kCount * sizeof(float), cudaMemcpyDeviceToHost, stream);
    return values;
  }
  ncclResult_t error() const {
    ncclResult_t error = ncclSuccess;
    ncclCommGetAsyncError(comm, &error);
    return error;
  }
};

/// Each rank's data starts full of its index plus 1.
void on_ranks(int size, const std::function<void(const Rank&)>& work) {
  ncclUniqueId id;
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  std::vector<std::jthread> threads(size);
  for (int index = 0; index < size; ++index) {
    threads[index] = std::jthread([&, index] {
      Rank rank = {index};
      cudaSetDevice(index);
      cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking);
      cudaMalloc(reinterpret_cast<void**>(&rank.data), kCount * sizeof(float));
      const std::vector<float> values(kCount, index + 1);
      cudaMemcpyAsync(rank.data, values.data(), kCount * 4, cudaMemcpyHostToDevice, rank.stream);
      ASSERT_EQ(ncclCommInitRank(&rank.comm, size, id, index), ncclSuccess);
      work(rank);
      EXPECT_EQ(cudaFree(rank.data), cudaSuccess);
      cudaStreamDestroy(rank.stream);
    });
  }
}

TEST(Nccl, OneRankThatWaitsDrivesTheOthersLazyStreams) {
  std::latch first_has_read(1);
  on_ranks(3, [&](const Rank& rank) {
    for (int run = 0; run < 2; ++run) rank.all_reduce();
    if (rank.index != 0) first_has_read.wait();
    EXPECT_EQ(rank.values(), std::vector<float>(kCount, 3 * (1 + 2 + 3)));
    if (rank.index == 0) first_has_read.count_down();
    EXPECT_EQ(ncclCommDestroy(rank.comm), ncclSuccess);
  });
}

TEST(Nccl, RanksOfOneProcessCannotReplayACollective) {
  const auto replay = [](const Rank& rank) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal);
    rank.all_reduce();
    cudaStreamEndCapture(rank.stream, &graph);
    cudaGraphInstantiateWithFlags(&executable, graph);
    cudaGraphLaunch(executable, rank.stream);
    EXPECT_EQ(cudaStreamSynchronize(rank.stream), cudaErrorLaunchFailure);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    ncclCommAbort(rank.comm);
    cudaDeviceReset();
  };
  expect_report([&] { on_ranks(2, replay); }, {"can deadlock"});
}

TEST(Nccl, ANonBlockingCallMustBeWaitedFor) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Rank rank;
  ASSERT_EQ(ncclCommInitRankConfig(&rank.comm, 1, id, 0, &config), ncclInProgress);
  cudaMalloc(reinterpret_cast<void**>(&rank.data), kCount * sizeof(float));
  for (int call = 0; call < 2; ++call) {
    expect_report([&] { EXPECT_EQ(rank.all_reduce(), ncclInvalidArgument); }, {"in progress"});
    EXPECT_EQ(rank.error(), ncclInProgress);
    EXPECT_EQ(rank.error(), ncclSuccess);
    EXPECT_EQ(rank.all_reduce(), ncclInProgress);
  }
  ncclCommAbort(rank.comm);
  cudaFree(rank.data);
}

TEST(Nccl, SendsInAGroupDoNotWaitForEachOther) {
  on_ranks(2, [](const Rank& rank) {
    ncclGroupStart();
    ncclSend(rank.data, 1, ncclFloat32, 1 - rank.index, rank.comm, rank.stream);
    ncclRecv(rank.data + 1, 1, ncclFloat32, 1 - rank.index, rank.comm, rank.stream);
    EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
    EXPECT_EQ(rank.values()[1], 2 - rank.index);
    ncclBroadcast(rank.data, rank.data, kCount, ncclFloat32, 1, rank.comm, rank.stream);
    EXPECT_EQ(rank.values().back(), 2);
    ncclCommDestroy(rank.comm);
  });
}

TEST(Nccl, AnInjectedFailureHoldsEveryRankUntilItAborts) {
  const ScopedVariable failure("LOCKSTEP_EMULATOR_NCCL_FAILURE", "1:1");
  std::latch second_has_aborted(1);
  on_ranks(2, [&](const Rank& rank) {
    rank.all_reduce();
    EXPECT_EQ(rank.values()[0], 3);
    rank.all_reduce();
    if (rank.index == 0) second_has_aborted.wait();
    do {
      EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
    } while (rank.index == 1 && rank.error() == ncclSuccess);
    EXPECT_EQ(rank.error(), rank.index == 1 ? ncclRemoteError : ncclSuccess);
    ncclCommAbort(rank.comm);
    EXPECT_EQ(cudaStreamSynchronize(rank.stream), cudaSuccess);
    if (rank.index == 1) second_has_aborted.count_down();
  });
}

TEST(Nccl, RanksThatDisagreeAreReported) {
  std::atomic<bool> noticed = false;
  const auto disagree = [&](const Rank& rank) {
    rank.all_reduce(10 + rank.index);
    while (!noticed) {
      cudaStreamQuery(rank.stream);
      if (rank.error() == ncclInvalidUsage) noticed = true;
    }
    ncclCommAbort(rank.comm);
  };
  expect_report([&] { on_ranks(2, disagree); }, {"ncclAllReduce of 10", "ncclAllReduce of 11"});
}

TEST(Nccl, TwoRanksCannotShareADevice) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  const auto join = [&](int rank) {
    ncclComm_t comm = nullptr;
    EXPECT_EQ(ncclCommInitRank(&comm, 2, id, rank), ncclInvalidUsage);
  };
  expect_report(
      [&] {
        const std::jthread second(join, 1);
        join(0);
      },
      {"two ranks are on device 0"});
}

}  // namespace
}  // namespace lockstep::cuda
