#include "runtime/inspect/collective_checks.h"

#include <algorithm>
#include <cmath>

#include "core/dtype.h"
#include "kernels/check/workbench.h"

namespace lockstep {
namespace {

/// Communicators change their method with the size, and cut a large message into pieces.
constexpr size_t kCounts[] = {1, 1001, 150'001};

/// Whole numbers, so small that their sum over the ranks is exact even in bfloat16.
Values share_of(int rank, int ranks, size_t count) {
  Values values = noise(rank, count, DType::float64, std::max(256.0 / ranks, 1.5));
  for (double& value : values) value = std::trunc(value);
  return values;
}

Values sum_of_shares(int ranks, size_t count) {
  Values sums(count);
  for (int rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(sums, share_of(rank, ranks, count), sums.begin(), std::plus());
  }
  return sums;
}

/// One collective's check, on one rank.
class Trial {
 public:
  Trial(RankContext rank, const char* name) : rank_(rank), bench_(rank.backend) {
    result_.name = name;
  }

  Values own_share(size_t count) const {
    return share_of(rank_.ranks.rank(), rank_.ranks.size(), count);
  }
  Workbench& bench() { return bench_; }

  void expect(const void* data, DType type, const Values& want) {
    const auto done = rank_.backend.make_event();
    done->record();
    done->wait([&] { rank_.ranks.check(); });
    result_.expect_near("the result", bench_.get(data, type, want.size()), want, 0.0);
  }

  CheckResult finish() {
    bench_.check_guards(result_);
    return result_;
  }

 private:
  RankContext rank_;
  Workbench bench_;
  CheckResult result_;
};

CheckResult check_all_reduce(RankContext rank) {
  Trial trial(rank, "all-reduce");
  const DType type = rank.backend.traits().partial_type;
  for (const size_t count : kCounts) {
    void* data = trial.bench().put(trial.own_share(count), type);
    rank.ranks.all_reduce(data, count, type);
    trial.expect(data, type, sum_of_shares(rank.ranks.size(), count));
  }
  return trial.finish();
}

CheckResult check_gather(RankContext rank) {
  Trial trial(rank, "gather");
  const int ranks = rank.ranks.size();
  for (const size_t count : kCounts) {
    const size_t bytes = count * sizeof(float);
    void* all = trial.bench().blank(ranks * bytes);
    rank.ranks.gather(trial.bench().floats(trial.own_share(count)), all, bytes);
    Values want;
    for (int from = 0; from < ranks; ++from) {
      std::ranges::copy(share_of(from, ranks, count), std::back_inserter(want));
    }
    if (rank.ranks.rank() != 0) std::ranges::fill(want, kBlank);
    trial.expect(all, DType::float32, want);
  }
  return trial.finish();
}

CheckResult check_broadcast(RankContext rank) {
  Trial trial(rank, "broadcast");
  for (const size_t count : kCounts) {
    void* data = trial.bench().put(trial.own_share(count), DType::float32);
    rank.ranks.broadcast(data, count * sizeof(float));
    trial.expect(data, DType::float32, share_of(0, rank.ranks.size(), count));
  }
  return trial.finish();
}

CheckResult check_replayed_all_reduce(RankContext rank, int replay_size) {
  Trial trial(rank, "all-reduce in a graph");
  const DType type = rank.backend.traits().partial_type;
  const size_t count = kCounts[1];
  const size_t bytes = count * size_of(type);
  const void* share = trial.bench().put(trial.own_share(count), type);
  void* sums = trial.bench().blank(bytes);
  const CopyRowsArgs reset = {.from = share, .to = sums, .count = 1, .bytes = bytes};
  const auto add_up = [&] { rank.ranks.all_reduce(sums, count, type); };
  for (int run = 0; run < 3; ++run) {
    rank.backend.copy_rows(reset);
    rank.backend.replay(replay_size, add_up);
    trial.expect(sums, type, sum_of_shares(rank.ranks.size(), count));
  }
  return trial.finish();
}

}  // namespace

std::vector<CheckResult> check_collectives(RankContext rank) {
  std::vector<CheckResult> results = {check_all_reduce(rank), check_gather(rank),
                                      check_broadcast(rank)};
  if (const int size = rank.backend.replay_size(1, 1); size > 0) {
    results.push_back(check_replayed_all_reduce(rank, size));
  }
  return results;
}

}  // namespace lockstep
