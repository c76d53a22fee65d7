#pragma once

#include <lockstep/model_info.h>
#include <lockstep/options.h>

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "runtime/executor/executor.h"
#include "runtime/executor/local_ranks.h"
#include "runtime/executor/orders.h"
#include "runtime/executor/pipeline.h"
#include "runtime/models/generation_config.h"

namespace lockstep {

/// What only rank 0 reads from the model's folder.
struct Language {
  std::shared_ptr<const Tokenizer> tokenizer;
  GenerationConfig generation;
  uint64_t hash = 0;
};

/// A model whose layers are shared out over all of a job's ranks. Whoever makes its plans owns the
/// blocks: the scheduler in an `Engine`, or the host through a `Runner`.
class TensorParallelExecutor final : public Executor {
 public:
  TensorParallelExecutor(const EngineOptions& options, CacheGroups groups);
  ~TensorParallelExecutor() override;

  bool has_room() const override {
    return pipeline_ ? pipeline_->has_room() : worker_->runner().has_room();
  }
  bool busy() const override {
    return pipeline_ ? pipeline_->busy() : worker_->steps_in_flight() > 0;
  }
  void submit(const StepPlan& plan) override;
  void submit_samples(const StepPlan& plan) override;
  StepResult wait() override;
  void check() const override { ranks_.own().vitals->alarm().check(); }
  std::span<const RankFigures> figures() const override {
    return pipeline_ ? pipeline_->figures() : orders_->figures;
  }
  const ExpertFigures* expert_figures() const override {
    return pipeline_ ? pipeline_->expert_figures() : worker_->runner().expert_figures();
  }
  /// Runs a step of the model's `draft`, and waits for it. The last stage has none in flight.
  StepResult draft(const StepPlan& plan);
  /// Has the other ranks run `call`, while this one runs `own_part` on its worker. If that throws
  /// an `AgreedError` the ranks go on; after any other error they cannot.
  template <typename Part>
  auto call_workers(const CallWorkers& call, const Part& own_part) {
    const Vitals::Stage stage = worker_->busy();
    if (pipeline_) pipeline_->announce(call);
    orders_->send(call);
    return own_part(*worker_);
  }

  bool leads() const { return ranks_.own().control->rank() == 0; }
  void require_leader() const;
  /// Runs `work` on rank 0. If it throws, every process throws the same error. Whatever rank 0
  /// alone may fail at while the others are still starting belongs in here.
  void finish_loading(const std::function<void()>& work);
  void follow();
  /// Lets the other ranks go, and ends the watch over them. No step can follow.
  void dismiss();

  /// Any thread may ask. The result lasts as long as this does, and an update leaves it as it is.
  const ModelInfo& info() const { return *current_info_; }
  void describe_new_weights();
  const Language& language() const { return language_; }
  LocalRanks& ranks() { return ranks_; }
  const Worker& worker() const { return *worker_; }

 private:
  ModelInfo describe(const EngineOptions& options) const;

  Language language_;
  LocalRanks ranks_;
  std::unique_ptr<Worker> worker_;
  std::optional<OrderChannel> orders_;
  std::optional<Pipeline> pipeline_;  ///< On rank 0, if there are several stages.
  ModelInfo info_;
  std::list<ModelInfo> later_infos_;
  std::atomic<const ModelInfo*> current_info_ = &info_;
  EngineOptions stamped_;  ///< The options that stamps depend on.
};

}  // namespace lockstep
