#include "runtime/executor/pipeline.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"

namespace lockstep {
namespace {

constexpr size_t kStep = Order(ExecuteModel()).index();

template <typename SomeParcel>
void for_each_array(SomeParcel& parcel, const auto& visit) {
  visit(parcel.order);
  visit(parcel.states);
  visit(parcel.figures);
  visit(parcel.experts.tokens);
  visit(parcel.experts.rank_tokens);
  visit(parcel.routes);
}

Message pack(const Parcel& parcel) {
  Message message;
  const auto put = [&](std::span<const std::byte> bytes) {
    message.insert(message.end(), bytes.begin(), bytes.end());
  };
  const auto put_value = [&](const auto& value) { put(std::as_bytes(std::span(&value, 1))); };
  put_value(parcel.kind);
  put_value(parcel.experts.busiest_tokens);
  for_each_array(parcel, [&](const auto& array) { put_value(array.size()); });
  for_each_array(parcel, [&](const auto& array) { put(std::as_bytes(std::span(array))); });
  return message;
}

Parcel unpack(std::span<const std::byte> message) {
  const auto take = [&](std::span<std::byte> to) {
    std::ranges::copy(message.first(to.size()), to.begin());
    message = message.subspan(to.size());
  };
  const auto take_value = [&](auto& value) { take(std::as_writable_bytes(std::span(&value, 1))); };
  Parcel parcel;
  take_value(parcel.kind);
  take_value(parcel.experts.busiest_tokens);
  for_each_array(parcel, [&](auto& array) {
    size_t size = 0;
    take_value(size);
    array.resize(size);
  });
  for_each_array(parcel, [&](auto& array) { take(std::as_writable_bytes(std::span(array))); });
  return parcel;
}

void add_experts(const ExpertFigures& own, const Links& links, ExpertFigures& all) {
  for (size_t expert = 0; expert < own.tokens.size(); ++expert)
    all.tokens[expert] += own.tokens[expert];
  std::ranges::copy(own.rank_tokens, all.rank_tokens.begin() + links.control->rank());
  // The imbalance compares this with the mean of all ranks, of which a layer has only a stage's.
  all.busiest_tokens += own.busiest_tokens / links.mesh.stages;
}

int count_tokens(const StepPlan& plan) { return static_cast<int>(plan.tokens.size()); }

/// Runs a step on this rank's stage, and adds the stage's figures to the parcel.
StepResult run_stage(const Worker& worker, OrderChannel& stage, const StepPlan& plan,
                     Parcel& parcel) {
  ModelRunner& runner = worker.runner();
  const Links& links = worker.links();
  if (worker.settings().layers.first > 0) {
    Handover& handover = runner.handover();
    const bool on_their_way = handover.connected() && parcel.states.empty();
    on_their_way ? handover.expect_input(count_tokens(plan)) : handover.set_input(parcel.states);
  }
  stage.send(ExecuteModel{&plan});
  runner.submit(plan);
  StepResult result = runner.wait();
  append_routes(parcel.routes, result.routes, plan.tokens.size());
  result.routes = parcel.routes;
  stage.figures[0] = runner.figures();
  std::ranges::copy(stage.figures, parcel.figures.begin() + links.control->rank());
  if (const ExpertFigures* experts = runner.expert_figures())
    add_experts(*experts, links, parcel.experts);
  return result;
}

/// The work of the first rank of a stage that is not the last.
void lead_stage(Worker& worker, OrderChannel& stage) {
  Ring& ring = *worker.links().ring;
  StepPlan plan(worker.settings().cache);
  while (!stage.released()) {
    Parcel parcel = unpack(ring.receive());
    const Order order = read_order(parcel.kind, parcel.order, plan);
    if (parcel.kind == kStep) {
      const Vitals::Stage busy = worker.busy();
      if (worker.settings().layers.first == 0) {
        plan.embeddings.resize(parcel.states.size() / sizeof(float));
        std::ranges::copy(parcel.states,
                          std::as_writable_bytes(std::span(plan.embeddings)).begin());
      }
      run_stage(worker, stage, plan, parcel);
      const std::span<const std::byte> output = worker.runner().handover().output();
      parcel.states.assign(output.begin(), output.end());
    }
    // This is no part of a step: rank 0 may take any time to ask for the result.
    ring.send(pack(parcel));
    ring.flush();
    if (parcel.kind == kStep) {
      Handover& handover = worker.runner().handover();
      if (handover.connected()) handover.send_output(count_tokens(plan));
      continue;
    }
    const Vitals::Stage busy = worker.busy();
    stage.send(order);
    if (const auto* call = std::get_if<CallWorkers>(&order)) run_worker_method(worker, *call);
  }
}

/// On rank 0, for which this wait is a part of a step.
Parcel await_parcel(const Worker& worker) {
  const Vitals::Stage waiting(*worker.links().vitals, Activity::waiting);
  return unpack(worker.links().ring->receive());
}

}  // namespace

Pipeline::Pipeline(const Worker& worker, OrderChannel& stage)
    : worker_(worker),
      stage_(stage),
      plans_(worker.links().mesh.stages, StepPlan(worker.settings().cache)) {
  const int ranks = worker.links().mesh.ranks();
  blank_.kind = kStep;
  blank_.figures.resize(ranks);
  const ModelShard whole(worker.spec(), {});
  for (const CountedExperts& layer : whole.needs.experts) {
    std::vector<double>& tokens = blank_.experts.tokens;
    tokens.resize(std::max<size_t>(tokens.size(), layer.counters.count));
    blank_.experts.rank_tokens.resize(ranks);
  }
  latest_ = blank_;
}

Pipeline::~Pipeline() {
  try {
    const Vitals::Stage busy = worker_.busy();
    announce(Shutdown());
  } catch (const std::exception& error) {
    worker_.abort(error);
  }
}

void Pipeline::submit(const StepPlan& plan) {
  plans_[submitted_++ % plans_.size()] = plan;
  Parcel parcel = blank_;
  plan.write(parcel.order);
  const auto embeddings = std::as_bytes(std::span(plan.embeddings));
  parcel.states.assign(embeddings.begin(), embeddings.end());
  worker_.links().ring->send(pack(parcel));
}

StepResult Pipeline::wait() {
  if (early_.empty()) early_.push_back(await_parcel(worker_));
  latest_ = std::move(early_.front());
  early_.pop_front();
  return run_stage(worker_, stage_, plans_[finished_++ % plans_.size()], latest_);
}

void Pipeline::announce(const Order& order) {
  Ring& ring = *worker_.links().ring;
  Parcel announcement{.kind = order.index()};
  write_order(order, announcement.order);
  ring.send(pack(announcement));
  for (Parcel parcel; (parcel = await_parcel(worker_)).kind == kStep;) {
    // The stage before passes nothing else on until its states have been taken.
    if (Handover& handover = worker_.runner().handover(); handover.connected()) {
      const StepPlan& plan = plans_[(finished_ + early_.size()) % plans_.size()];
      parcel.states = handover.collect_input(count_tokens(plan));
    }
    early_.push_back(std::exchange(parcel, {}));
  }
  ring.flush();
}

void follow_orders(Worker& worker, OrderChannel& stage) {
  if (!worker.links().ring) return stage.follow();
  try {
    lead_stage(worker, stage);
  } catch (const std::exception& error) {
    fail("{}", worker.abort(error));
  }
}

}  // namespace lockstep
