#include "runtime/executor/rank_group.h"

#include <algorithm>
#include <array>

#include "core/fail.h"

namespace lockstep {
namespace {

/// Block tables grow as sequences decode. With room for this many entries, that allocates nothing.
size_t most_table_entries(const Settings& settings) {
  const size_t tables = settings.max_encoder_tokens > 0 ? 2 : 1;
  return tables * settings.max_sequences * ceil_div(settings.max_model_len, settings.block_size);
}

}  // namespace

RankGroup::RankGroup(Rank& rank)
    : rank_(rank),
      host_(*rank.links().control),
      header_(2 + 2 * host_.size()),
      figures_(host_.size()) {
  // The rest of a decode's plan is smaller than this for each sequence.
  constexpr size_t kSequenceBytes = 256;
  if (host_.size() == 1) return;
  message_.reserve(most_table_entries(rank.settings()) * sizeof(int32_t) +
                   rank.settings().max_sequences * kSequenceBytes);
}

RankGroup::~RankGroup() {
  try {
    if (host_.rank() == 0) {
      const Vitals::Stage stage = rank_.busy();
      message_.clear();
      exchange(Order::stop);
    } else if (!released_) {
      fail("its engine was destroyed while rank 0 still needs it");
    }
  } catch (const std::exception& error) {
    rank_.abort(error);
  }
}

// An order's header travels as a sum in which each rank fills in its own places: rank 0 the order
// and the size of its message, and every rank its figures. So these cost no collective of their
// own.
RankGroup::Order RankGroup::exchange(Order order) {
  std::ranges::fill(header_, 0);
  if (host_.rank() == 0) {
    header_[0] = static_cast<double>(order);
    header_[1] = static_cast<double>(message_.size());
  }
  const RankFigures own = rank_.worker().figures();
  header_[2 + 2 * host_.rank()] = own.compute_seconds;
  header_[3 + 2 * host_.rank()] = own.collective_seconds;
  host_.all_reduce(header_.data(), header_.size(), DType::float64);
  for (size_t rank = 0; rank < figures_.size(); ++rank) {
    figures_[rank] = {header_[2 + 2 * rank], header_[3 + 2 * rank]};
  }
  message_.resize(static_cast<size_t>(header_[1]));
  if (!message_.empty()) host_.broadcast(message_.data(), message_.size());
  return static_cast<Order>(header_[0]);
}

void RankGroup::submit(const StepPlan& plan) {
  const Vitals::Stage stage = rank_.busy();
  if (host_.size() > 1) {
    plan.write(message_);
    exchange(Order::step);
  }
  rank_.worker().submit(plan);
}

StepResult RankGroup::wait() {
  const Vitals::Stage stage = rank_.busy();
  const StepResult result = rank_.worker().wait();
  figures_[0] = rank_.worker().figures();
  return result;
}

void RankGroup::follow() {
  if (released_) return;
  Worker& worker = rank_.worker();
  StepPlan plan;
  try {
    plan.block_tables.reserve(most_table_entries(rank_.settings()));
    for (Order order{}; (order = exchange(Order::stop)) != Order::stop;) {
      const Vitals::Stage stage = rank_.busy();
      if (order == Order::measure) {
        measure();
        continue;
      }
      plan.read(message_);
      worker.submit(plan);
      if (!worker.has_room()) worker.wait();
    }
  } catch (const std::exception& error) {
    fail("{}", rank_.abort(error));
  }
  released_ = true;
}

DeviceLimits RankGroup::measure_limits() {
  const Vitals::Stage stage = rank_.busy();
  message_.clear();
  exchange(Order::measure);
  return measure();
}

DeviceLimits RankGroup::measure() {
  const DeviceLimits own = rank_.backend().measure_limits([this] {
    double nothing = 0;
    host_.all_reduce(&nothing, 1, DType::float64);
  });
  std::array sums = {own.bytes_per_second, own.flops_per_second};
  host_.all_reduce(sums.data(), sums.size(), DType::float64);
  return {.bytes_per_second = sums[0], .flops_per_second = sums[1]};
}

}  // namespace lockstep
