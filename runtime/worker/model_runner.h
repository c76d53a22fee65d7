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
#include "runtime/worker/handover.h"
#include "runtime/worker/route_log.h"
#include "runtime/worker/settings.h"
#include "runtime/worker/step_inputs.h"

namespace lockstep {

class HostPool;
class LoraSlots;
class LoraStore;

/// Runs plans on one rank. It holds the weights and the cache, and decides nothing.
class ModelRunner {
 public:
  /// Loads the weights, and makes no collective call. `host` is only watched for failure.
  /// `spec` outlives the worker. It makes a second runner for the model's `draft`, whose `target`
  /// it is, and which keeps its keys in this one's pool.
  ModelRunner(RankContext rank, Communicator& host, const ModelSpec& spec,
              const WeightSource& weights, const Settings& settings,
              const LoraStore* loras = nullptr, ModelRunner* target = nullptr);
  ~ModelRunner();

  /// It may be resized only before a step is recorded.
  BlockPool& pool() { return pool_; }
  std::span<const CacheNeed> caches() const { return model_.needs().caches; }
  /// Makes room in host memory for so many of the pool's blocks.
  void offload(int host_blocks);
  /// Queues copies between the pool and that memory.
  void move(std::span<const BlockMove> moves);
  /// Runs the largest step once, on all ranks together, and empties the pool that it ran in.
  void warm_up();
  int warm_up_blocks() const;
  /// The names of all that is replayed. Each size that a decode step may be padded to, from the
  /// largest down, names the step's layers, and its negative names the head and the sampling.
  /// A drafter's names are further from 0.
  std::vector<int> replay_sizes() const;
  /// Runs one of those once, on all ranks together, while the pool holds nothing. Returns what its
  /// replays do.
  std::function<void()> rehearse(int size);

  bool has_room() const {
    return !unsampled_ && in_flight() < rank_.backend.traits().steps_in_flight;
  }
  int in_flight() const { return static_cast<int>(submitted_ - finished_); }
  /// Queues a step. The plan may be changed once this returns.
  void submit(const StepPlan& plan) { submit(plan, experts_.has_value()); }
  /// Queues the rest of a step whose plan said `samples_later`. Other ranks have queued theirs.
  void submit_samples(const StepPlan& plan);
  /// Waits for the oldest step. The result is empty on ranks other than 0.
  StepResult wait();
  /// Runs a step of the drafter, and waits for it.
  StepResult draft(const StepPlan& plan);

  /// Only one of several stages has it.
  Handover& handover() { return *handover_; }

  RankFigures figures() const;
  /// Counts on from those of the runner that it replaces.
  void carry_over(const RankFigures& figures) {
    collective_seconds_ = figures.collective_seconds;
    step_seconds_ = figures.compute_seconds + collective_seconds_;
  }
  /// Of the step that was last waited for. Only the first rank of a stage with experts has them.
  const ExpertFigures* expert_figures() const { return experts_ ? &experts_->figures() : nullptr; }

 private:
  struct Flight {
    std::unique_ptr<Event> start;
    std::unique_ptr<Event> end;
    StepResult result;
    bool counted = false;
  };

  /// A step whose layers are queued.
  struct Unsampled {
    const int32_t* logit_rows = nullptr;
    int padded_size = 0;
  };

  /// The work after the layers. Only rank 0 has what it takes to sample.
  struct Head {
    const int32_t* logit_rows = nullptr;
    int rows = 0;
    SampleArgs args;
    const SampleTables* tables = nullptr;
    std::span<float* const> targets;  ///< For the rows after those that are sampled.
  };

  int replay_size(const StepPlan& plan) const;
  StagedPlan stage(const StepPlan& plan, int padded_size);
  /// A trial at start-up is not `counted` in the experts' figures.
  void submit(const StepPlan& plan, bool counted);

  void run_largest_step();
  /// See `replay_sizes`.
  int replay_name(int size) const;

  void make_drafter(const DraftSpec& draft, const WeightSource& weights);
  /// For a prediction head. See `StepPlan::hidden_rows`.
  void take_hidden_states(const StepPlan& plan, bool keeps_only_logit_rows);

  void grow(StepBuffer& buffer, size_t bytes);
  void stage_embeddings(const StepPlan& plan);
  void add_embeddings(std::span<const TokenId> tokens, std::span<const float> values,
                      std::vector<EmbeddedRun>& runs);

  Head stage_head(const StepPlan& plan, const int32_t* logit_rows, int padded_size);
  void run_head(const Head& head);
  void return_logits(const Rows& logits, int first, std::span<float* const> targets);
  void await(Event& event);

  RankContext rank_;
  DecodeKernels* decode_kernels_;  ///< The back end, if it has them.
  Communicator& host_;
  Settings settings_;
  int vocab_size_;
  int hidden_size_;
  bool feeds_mtp_head_;  ///< Then every token needs its final hidden state.
  ModelRunner* target_;
  Model model_;
  std::unique_ptr<BlockPool> own_pool_;  ///< A drafter has none.
  BlockPool& pool_;
  std::shared_ptr<HostPool> host_pool_;

  StepInputs inputs_;
  std::shared_ptr<LoraSlots> loras_;
  StepBuffer sample_rows_;
  StepBuffer sample_tables_;  ///< It grows, so a replay finds it by way of the one before.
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
  std::optional<RouteLog> routes_;
  std::unique_ptr<Handover> handover_;
  std::array<Flight, 2> flights_;
  std::optional<Unsampled> unsampled_;
  uint64_t submitted_ = 0;
  uint64_t finished_ = 0;
  double step_seconds_ = 0;
  double collective_seconds_ = 0;

  // Of a prediction head.
  StepBuffer hidden_rows_{rank_.backend};
  std::vector<int32_t> last_logit_rows_;  ///< Where their hidden states are.

  bool has_draft_ = false;               ///< In this stage, though maybe not on this rank.
  std::unique_ptr<Communicator> alone_;  ///< For a drafter on this rank alone.
  std::unique_ptr<ModelRunner> drafter_;
};

}  // namespace lockstep
