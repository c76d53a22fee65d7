// A worker gives up its model and its cache, and loads them again: to sleep, and to change weights.

#include <utility>

#include "parallel/transport/agreement.h"
#include "runtime/trials/survey.h"
#include "runtime/worker/tensor_file.h"
#include "runtime/worker/worker.h"

namespace lockstep {

ModelWeights::Trial Worker::trial() const {
  return [this](const ModelSpec& spec, const WeightSource& source) {
    const Vitals::Stage loading(*links_.vitals, Activity::loading);
    const Communicator& stage = links_.stage();
    trials::load_in_vain(
        [&](RankContext rank) {
          const ModelRunner runner(rank, rank.ranks, spec, source, settings_);
        },
        backend().traits(), stage.rank(), stage.size());
  };
}

void Worker::stage_folder(const std::filesystem::path& folder) {
  staged_.reset();
  staged_ =
      weights_->with_folder(*links_.control, folder, [&] { return read_config_(folder); }, trial());
}

void Worker::stage_tensors(const TensorFile* tensors) {
  staged_.reset();
  Communicator& host = *links_.control;
  staged_ = weights_->with_tensors(host, *share_tensors(host, tensors), trial());
}

void Worker::commit_update() {
  const std::unique_ptr<ModelWeights> older = std::exchange(weights_, std::move(staged_));
  drop_runner();
  try {
    together(*links_.control, [&] { weights_->require_intact("update again"); });
    load_awake_parts();
  } catch (const AgreedError&) {
    drop_runner();
    weights_->discard();
    throw;
  }
}

void Worker::require_intact_weights() const {
  together(*links_.control, [&] {
    weights_->require_intact(
        "the weights could not be woken from it, so update them first, or sleep at level 2");
  });
}

void Worker::sleep(bool keeps_weights) {
  drop_runner();
  if (!keeps_weights) weights_->discard();
  awake_ = {.weights = false, .cache = false};
  together(*links_.control, [] {});  // Every rank's memory is free when rank 0 returns.
}

void Worker::wake_up(AwakeParts parts) {
  const AwakeParts before =
      std::exchange(awake_, {awake_.weights || parts.weights, awake_.cache || parts.cache});
  try {
    together(*links_.control, [&] {
      if (!runner_) weights_->require_intact({});
    });
  } catch (const AgreedError&) {
    weights_->discard();  // As after level 2. The update that wrote to the file is likely next.
  }
  const bool had_runner = runner_ != nullptr;
  try {
    load_awake_parts();
  } catch (const AgreedError&) {
    had_runner ? runner_->pool().resize(0) : drop_runner();
    awake_ = before;
    throw;
  }
}

void Worker::load_awake_parts() {
  if (!awake_.weights || weights_->source() == nullptr) return;
  Communicator& host = *links_.control;
  if (!runner_) {
    together(host, [&] {
      const Vitals::Stage loading(*links_.vitals, Activity::loading);
      make_runner();
    });
  }
  if (!awake_.cache || has_pool_) return;
  together(host, [&] { fill_pool(); });
  record_graphs(log_);
  has_pool_ = true;
  together(host, [] {});
}

void Worker::drop_runner() {
  retired_figures_ = figures();
  runner_.reset();
  has_pool_ = false;
  backend().trim();
}

}  // namespace lockstep
