#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "kvcache/block_pool.h"
#include "monitoring/metrics.h"
#include "runtime/models/model.h"
#include "runtime/scheduling/step_plan.h"
#include "runtime/worker/expert_load.h"
#include "runtime/worker/settings.h"
#include "runtime/worker/step_inputs.h"

namespace lockstep {

/// Runs plans on one rank. It holds the weights and the cache, and decides nothing.
class ModelRunner {
 public:
  /// Loads the weights, and makes no collective call. `host` is only watched for failure.
  /// `spec` outlives the worker.
  ModelRunner(RankContext rank, Communicator& host, const ModelSpec& spec,
              const WeightSource& weights, const Settings& settings);
  ~ModelRunner();

  /// It may be resized only before a step is recorded.
  BlockPool& pool() { return pool_; }
  /// Runs the largest step once, on all ranks together, and empties the pool that it ran in.
  void warm_up();
  int warm_up_blocks() const;
  /// Every size that a decode step may be padded to and replayed at, from the largest down.
  std::vector<int> replay_sizes() const;
  /// Runs a decode step of such a size once, on all ranks together, while the pool holds nothing.
  /// Returns what the replays of that size do.
  std::function<void()> rehearse(int size);

  bool has_room() const { return in_flight() < rank_.backend.traits().steps_in_flight; }
  int in_flight() const { return static_cast<int>(submitted_ - finished_); }
  /// Queues a step. The plan may be changed once this returns.
  void submit(const StepPlan& plan) { submit(plan, experts_.has_value()); }
  /// Waits for the oldest step. The result is empty on ranks other than 0.
  StepResult wait();

  RankFigures figures() const;
  /// Of the step that was last waited for. Only rank 0 of a model with experts has them.
  const ExpertFigures* expert_figures() const { return experts_ ? &experts_->figures() : nullptr; }

 private:
  struct Flight {
    std::unique_ptr<Event> start;
    std::unique_ptr<Event> end;
    StepResult result;
    bool counted = false;
  };

  int replay_size(const StepPlan& plan) const;
  /// A trial at start-up is not `counted` in the experts' figures.
  void submit(const StepPlan& plan, bool counted);

  void grow(StepBuffer& buffer, size_t bytes);
  void stage_embeddings(const StepPlan& plan);
  void add_embeddings(std::span<const TokenId> tokens, std::span<const float> values,
                      std::vector<EmbeddedRun>& runs);

  StepResult sample(const StepPlan& plan, const int32_t* logit_rows);
  void return_logits(const Rows& logits, int first, std::span<float* const> targets);
  SampleArgs stage_sampling(const StepPlan& plan, StepResult& result);
  void await(Event& event);

  RankContext rank_;
  Communicator& host_;
  Settings settings_;
  int vocab_size_;
  int hidden_size_;
  Model model_;
  BlockPool pool_;

  StepInputs inputs_;
  StepBuffer sampling_;
  StepBuffer results_;
  Buffer sampled_tokens_;
  Buffer previous_tokens_;

  // These are empty until a host first passes embeddings, or asks for logits.
  StepBuffer embeddings_;
  std::vector<EmbeddedRun> decoder_runs_;
  std::vector<EmbeddedRun> encoder_runs_;
  Buffer returned_logits_;
  std::unique_ptr<Event> logits_returned_;

  std::optional<ExpertLoad> experts_;
  std::array<Flight, 2> flights_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  double step_seconds_ = 0;
  double collective_seconds_ = 0;
};

}  // namespace lockstep
