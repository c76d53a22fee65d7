#pragma once

#include "runtime/models/blocks/block.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// What a multi-token prediction head does before its layer. See `MtpSpec`.
class MtpInput {
 public:
  static uint64_t weight_bytes(const ModelSpec& spec, const Shard& shard);

  MtpInput(const ModelSpec& spec, const Shard& shard, const WeightLoader& loader);

  /// Queues a copy of the hidden states for the next step. `rows` is in device memory.
  void take_hidden_states(Backend& backend, const Rows& from, const int32_t* rows, int count) const;
  /// Turns this rank's part of the embeddings, in the workspace's sum, into its part of the
  /// layer's input.
  void apply(RankContext rank, const Workspace& space, int count) const;

 private:
  float epsilon_;
  Range own_inputs_;
  Linear projection_;
  DeviceVector embedding_norm_;
  DeviceVector hidden_norm_;
  Activations hidden_;
  Activations halves_;
};

}  // namespace lockstep
