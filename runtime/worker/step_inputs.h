#pragma once

#include "runtime/models/blocks/step.h"
#include "runtime/scheduling/step_plan.h"
#include "runtime/worker/settings.h"
#include "runtime/worker/step_buffer.h"

namespace lockstep {

/// A plan in device memory.
struct StagedPlan {
  StackInput decoder;
  StackInput encoder;
  const BlockCopy* copies = nullptr;
  const int32_t* logit_rows = nullptr;
};

/// Moves plans to the device, and works out each token's position and slot on the way.
class StepInputs {
 public:
  StepInputs(Backend& backend, const Settings& settings);

  /// A `padded_size` above 0 is for a replay: the decoder's input then depends on that alone, and
  /// so does `logit_rows` if there are no more. The result lasts until the next call.
  StagedPlan stage(const StepPlan& plan, uint64_t step, int padded_size);

 private:
  StackInput add_tokens(std::span<const int32_t> ids, std::span<const SequenceSpan> sequences,
                        int padded_size);
  const int64_t* add_slots(const StepPlan& plan, std::span<const SequenceSpan> sequences,
                           int count);
  const int32_t* add_angle_rows(const StepPlan& plan, int count);
  SequenceBatch add_batch(std::span<const SequenceSpan> sequences, int padded_size);
  StateBatch add_states(std::span<const StateSpan> states, int padded_size);
  StackInput add_encoder(const StepPlan& plan);

  int max_model_len_;
  StepBuffer buffer_;
  std::vector<GroupInput> groups_;
  GroupInput encoder_group_;
  std::vector<SequenceSpan> encoder_spans_;
};

}  // namespace lockstep
