// The part of `ModelRunner` that makes and feeds a drafter.

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/fail.h"
#include "runtime/models/draft_spec.h"
#include "runtime/trials/absent_ranks.h"
#include "runtime/worker/model_runner.h"

namespace lockstep {
namespace {

Settings drafter_settings(const DraftSpec& draft, const Settings& target) {
  return {.weights = draft.format(target.weights.type),
          .cache_type = target.cache_type,
          .cache = target.cache,
          .max_model_len = draft.context(target.max_model_len),
          .max_sequences = target.max_sequences,
          // It also takes the token that each sequence has just sampled.
          .max_batched_tokens = target.max_batched_tokens + target.max_sequences,
          .replay = target.replay,
          .deterministic = target.deterministic,
          .layers = {0, static_cast<int>(draft.model.decoder.layers.size())}};
}

}  // namespace

void ModelRunner::make_drafter(const DraftSpec& draft, const WeightSource& weights) {
  has_draft_ = true;
  if (const std::string file = draft.checkpoint ? draft.checkpoint->overwritten_file() : "";
      !file.empty()) {
    reject("the draft model's {} has been written to since it was loaded; start a new engine",
           file);
  }
  if (draft.alone && host_.rank() > 0) return;
  if (draft.alone) alone_ = std::make_unique<trials::AbsentRanks>(0, 1);
  drafter_ = std::make_unique<ModelRunner>(
      RankContext{rank_.backend, alone_ ? *alone_ : rank_.ranks}, alone_ ? *alone_ : host_,
      draft.model, draft.weights ? *draft.weights : weights, drafter_settings(draft, settings_),
      nullptr, this);
}

StepResult ModelRunner::draft(const StepPlan& plan) {
  drafter_->submit(plan);
  const StepResult result = drafter_->wait();
  step_seconds_ += std::exchange(drafter_->step_seconds_, 0);
  collective_seconds_ = rank_.ranks.seconds();
  return result;
}

void ModelRunner::take_hidden_states(const StepPlan& plan, bool keeps_only_logit_rows) {
  const size_t count = plan.hidden_rows.size();
  const bool own = plan.hidden_rows.front() < 0;
  hidden_rows_.begin(submitted_);
  const Mirrored<int32_t> rows = hidden_rows_.add<int32_t>(count);
  std::ranges::transform(plan.hidden_rows, rows.host.begin(),
                         [&](int32_t row) { return own ? last_logit_rows_[-1 - row] : row; });
  hidden_rows_.upload();
  model_.take_hidden_states(own ? model_ : target_->model_, rows.device, static_cast<int>(count));
  last_logit_rows_ = plan.logit_rows;
  if (keeps_only_logit_rows) std::iota(last_logit_rows_.begin(), last_logit_rows_.end(), 0);
}

}  // namespace lockstep
