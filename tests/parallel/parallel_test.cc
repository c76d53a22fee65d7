#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "parallel/transport/paced_communicator.h"
#include "parallel/transport/shared_memory.h"
#include "parallel/weights/shard_plan.h"

namespace lockstep {
namespace {

/// Runs `work` on each rank, and gives what each threw.
std::vector<std::string> on_ranks(int ranks, const std::function<void(Communicator&)>& work) {
  const auto communicators = make_thread_communicators(ranks);
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      try {
        work(*communicators[rank]);
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

std::vector<double> counting_from(double first, size_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST(SharedMemory, CollectivesOfAnySize) {
  for (const int ranks : {1, 2, 3, 5}) {
    const auto errors = on_ranks(ranks, [&](Communicator& host) {
      for (const size_t count : {0, 1, 1000, 16384, 40001}) {
        const size_t bytes = count * sizeof(double);
        const std::vector<double> own = counting_from(1.0 * count * host.rank(), count);

        std::vector<double> sums = own;
        host.all_reduce(sums.data(), count, DType::float64);
        for (size_t i = 0; i < count; ++i) {
          ASSERT_EQ(sums[i], 0.5 * count * ranks * (ranks - 1) + 1.0 * i * ranks);
        }

        std::vector<double> all(count * ranks);
        host.gather(own.data(), all.data(), bytes);
        EXPECT_TRUE(host.rank() != 0 || all == counting_from(0, all.size()));

        std::vector<double> in_place = own;
        in_place.resize(all.size());
        host.gather(in_place.data(), in_place.data(), bytes);
        EXPECT_TRUE(host.rank() != 0 || in_place == counting_from(0, all.size()));

        std::vector<double> first = own;
        host.broadcast(first.data(), bytes);
        EXPECT_EQ(first, counting_from(0, count));
      }
    });
    EXPECT_EQ(errors, std::vector<std::string>(ranks));
  }
}

TEST(SharedMemory, AnAbortReleasesTheRanksThatWait) {
  const auto errors = on_ranks(3, [](Communicator& host) {
    if (host.rank() == 1) host.abort("out of luck");
    double value = 0;
    host.all_reduce(&value, 1, DType::float64);
  });
  EXPECT_EQ(errors, std::vector<std::string>(3, "out of luck"));
}

TEST(Agreement, OneRanksErrorReachesAllAndNamesIt) {
  const auto errors = on_ranks(3, [](Communicator& host) {
    together(host, [&] {
      if (host.rank() == 2) reject("no file");
    });
  });
  EXPECT_EQ(errors, std::vector<std::string>(3, "rank 2: no file"));
}

TEST(Agreement, AnErrorOfAllNamesNoRank) {
  const auto errors = on_ranks(2, [](Communicator& host) { together(host, [] { reject("no"); }); });
  EXPECT_EQ(errors, std::vector<std::string>(2, "no"));
}

/// Like a GPU's communicator, it returns without waiting for the other ranks.
class LaunchOnly final : public Communicator {
 public:
  explicit LaunchOnly(std::function<void()> on_launch) : on_launch_(std::move(on_launch)) {}

  int rank() const override { return 0; }
  int size() const override { return 0; }
  double seconds() const override { return 0; }
  void all_reduce(void* /*data*/, size_t /*count*/, DType /*type*/) override { on_launch_(); }
  void gather(const void* /*from*/, void* /*to*/, size_t /*bytes*/) override { on_launch_(); }
  void broadcast(void* /*data*/, size_t /*bytes*/) override { on_launch_(); }
  void abort(const std::string& /*reason*/) noexcept override {}

 private:
  std::function<void()> on_launch_;
};

TEST(PacedCommunicator, NoRankDoesOtherWorkWhileACollectiveIsPartlyLaunched) {
  constexpr int kRanks = 3;
  std::atomic<int> launched = 0;
  const auto errors = on_ranks(kRanks, [&](Communicator& host) {
    const auto count = [&] { ++launched; };
    const auto paced = make_paced_communicator(std::make_unique<LaunchOnly>(count), host);
    const std::vector<std::function<void()>> calls = {
        [&] { paced->all_reduce(nullptr, 1, DType::float16); },
        [&] { paced->gather(nullptr, nullptr, 1); }, [&] { paced->broadcast(nullptr, 1); }};
    for (int done = 0; const auto& call : calls) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2 * host.rank()));
      EXPECT_EQ(launched, done * kRanks);
      call();
      EXPECT_EQ(launched, ++done * kRanks);
    }
  });
  EXPECT_EQ(errors, std::vector<std::string>(kRanks));
}

TEST(PacedCommunicator, NothingIsLaunchedForARankThatHasFailed) {
  const auto errors = on_ranks(2, [](Communicator& host) {
    if (host.rank() == 1) return host.abort("out of memory");
    make_paced_communicator(std::make_unique<LaunchOnly>([] { ADD_FAILURE(); }), host)
        ->broadcast(nullptr, 1);
  });
  EXPECT_EQ(errors[0], "out of memory");
}

TEST(ShardPlan, RanksCoverTheModelOnceAndHoldTheKeysThatTheyUse) {
  const AttentionShape shape{.query_heads = 9, .kv_heads = 3, .head_dim = 64};
  for (int ranks = 1; ranks <= 9; ++ranks) {
    int heads = 0;
    int width = 0;
    int vocabulary = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const HeadShard shard = shard_heads(shape, rank, ranks);
      const Range mlp = deal(300, kMlpUnit, rank, ranks);
      const Range tokens = deal(50257, kVocabularyUnit, rank, ranks);
      EXPECT_EQ(shard.query_heads.first, std::exchange(heads, shard.query_heads.end()));
      EXPECT_EQ(mlp.first, std::exchange(width, mlp.end()));
      EXPECT_EQ(tokens.first, std::exchange(vocabulary, tokens.end()));
      EXPECT_NEAR(shard.query_heads.count, 9.0 / ranks, 0.99);
      EXPECT_TRUE(mlp.count == 0 || mlp.first % kMlpUnit == 0);
      EXPECT_EQ(shard.kv_heads.first, shard.query_heads.first / 3);
      EXPECT_EQ(shard.kv_heads.end() - 1, (shard.query_heads.end() - 1) / 3);
    }
    EXPECT_EQ(heads, 9);
    EXPECT_EQ(width, 300);
    EXPECT_EQ(vocabulary, 50257);
  }
  EXPECT_THROW(shard_heads(shape, 0, 10), Error);
}

}  // namespace
}  // namespace lockstep
