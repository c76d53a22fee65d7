#include "runtime/executor/orders.h"

#include <algorithm>

#include "core/fail.h"

namespace lockstep {

void write_order(const Order& order, std::vector<std::byte>& message) {
  message.clear();
  if (const auto* step = std::get_if<ExecuteModel>(&order)) step->plan->write(message);
  if (const auto* step = std::get_if<ExecuteDraft>(&order)) step->plan->write(message);
  if (const auto* call = std::get_if<CallWorkers>(&order)) {
    for (const std::string_view part : {call->method, std::string_view(" "), call->arguments}) {
      const auto bytes = std::as_bytes(std::span(part));
      message.insert(message.end(), bytes.begin(), bytes.end());
    }
  }
}

Order read_order(size_t kind, std::span<const std::byte> message, StepPlan& plan) {
  if (kind == Order(Shutdown()).index()) return Shutdown();
  if (kind == Order(ExecuteModel()).index()) {
    plan.read(message);
    return ExecuteModel{&plan};
  }
  if (kind == Order(ExecuteDraft()).index()) {
    plan.read(message);
    return ExecuteDraft{&plan};
  }
  const std::string_view text(reinterpret_cast<const char*>(message.data()), message.size());
  const size_t space = text.find(' ');
  return CallWorkers{text.substr(0, space), text.substr(space + 1)};
}

OrderChannel::OrderChannel(Worker& worker)
    : figures(worker.links().stage().size()),
      worker_(worker),
      host_(worker.links().stage()),
      header_(2 + 2 * host_.size()),
      plan_(worker.settings().cache) {
  if (host_.size() == 1) return;
  // Block tables grow as sequences decode. With room for the longest, that allocates nothing. The
  // rest of a decode's plan is smaller than this for each sequence and group.
  constexpr size_t kSequenceBytes = 256;
  const Settings& settings = worker.settings();
  message_.reserve(settings.max_table_entries() * sizeof(int32_t) +
                   kSequenceBytes * settings.max_sequences * settings.cache.groups.size());
  if (host_.rank() > 0) plan_.block_tables.reserve(settings.max_table_entries());
}

OrderChannel::~OrderChannel() {
  try {
    if (worker_.links().control->rank() == 0) {
      const Vitals::Stage stage = worker_.busy();
      send(Shutdown());
    } else if (!released_) {
      fail("its engine was destroyed while rank 0 still needs it");
    }
  } catch (const std::exception& error) {
    worker_.abort(error);
  }
}

// An order's header travels as a sum in which each rank fills in its own places: rank 0 the kind
// and the size of its message, and every rank its figures. So these cost no collective of their
// own.
size_t OrderChannel::exchange(size_t kind) {
  std::ranges::fill(header_, 0);
  if (host_.rank() == 0) {
    header_[0] = static_cast<double>(kind);
    header_[1] = static_cast<double>(message_.size());
  }
  const RankFigures own = worker_.figures();
  header_[2 + 2 * host_.rank()] = own.compute_seconds;
  header_[3 + 2 * host_.rank()] = own.collective_seconds;
  host_.all_reduce(header_.data(), header_.size(), DType::float64);
  for (size_t rank = 0; rank < figures.size(); ++rank) {
    figures[rank] = {header_[2 + 2 * rank], header_[3 + 2 * rank]};
  }
  message_.resize(static_cast<size_t>(header_[1]));
  if (!message_.empty()) host_.broadcast(message_.data(), message_.size());
  return static_cast<size_t>(header_[0]);
}

void OrderChannel::send(const Order& order) {
  released_ = std::holds_alternative<Shutdown>(order);
  if (host_.size() == 1) return;
  write_order(order, message_);
  exchange(order.index());
}

Order OrderChannel::receive() {
  const size_t kind = exchange(0);
  return read_order(kind, message_, plan_);
}

void OrderChannel::follow() {
  try {
    while (!released_) std::visit([this](const auto& order) { obey(order); }, receive());
  } catch (const std::exception& error) {
    fail("{}", worker_.abort(error));
  }
}

void OrderChannel::obey(const ExecuteModel& order) const {
  const Vitals::Stage stage = worker_.busy();
  ModelRunner& runner = worker_.runner();
  runner.submit(*order.plan);
  if (!runner.has_room()) runner.wait();
}

void OrderChannel::obey(const ExecuteDraft& order) const {
  const Vitals::Stage stage = worker_.busy();
  worker_.runner().draft(*order.plan);
}

void OrderChannel::obey(const CallWorkers& order) const {
  const Vitals::Stage stage = worker_.busy();
  run_worker_method(worker_, order);
}

}  // namespace lockstep
