#pragma once

// What blocks run on.

#include <optional>
#include <span>
#include <vector>

#include "kernels/decode_kernels.h"
#include "kvcache/block_pool.h"
#include "parallel/weights/layers.h"

namespace lockstep {

struct LoraBatch;

/// A step's sequences in one cache group.
struct GroupInput {
  const int64_t* slots = nullptr;  ///< Where each token's keys go in the pool.
  SequenceBatch batch;
};

/// The tokens that pass through a stack in one step, and where they belong, in device memory.
struct StackInput {
  int count = 0;
  const int32_t* tokens = nullptr;
  const int32_t* previous_tokens = nullptr;
  const int32_t* positions = nullptr;
  /// Each token's own row, plus `count` if `longrope`'s short factors turn it.
  const int32_t* angle_rows = nullptr;
  /// An encoder has one: its own rows to attend to, and the slots where the decoder will look.
  std::span<const GroupInput> groups;
  StateBatch states;
  /// If set, only these tokens get final hidden states, side by side. See `Stack::can_keep`.
  std::optional<std::span<const int32_t>> kept;
  /// Set if the back end has these, and the step is one that they take.
  DecodeKernels* decode_kernels = nullptr;
  const LoraBatch* lora = nullptr;  ///< Null if no token has an adapter.
};

/// The activations of one step. An encoder and its decoder take turns in them.
struct Workspace {
  Activations sum;  ///< What ranks add up.
  Activations residual;
  Activations normed;
  Activations expanded;  ///< A block's first projection.
  Activations mixed;     ///< What attention or the activation makes of that.
  std::vector<Activations> angles;
  Buffer scratch;   ///< The running block's own. See `Block::reserve`.
  Buffer carried;   ///< What one block leaves for later ones.
  Buffer counters;  ///< 32-bit counts that blocks add to, from 0 at the start.
  /// If routes are recorded: for each token, an `ExpertChoice` for each of `Needs::routes`.
  std::optional<Activations> routes;
};

struct BlockStep {
  Backend& backend;
  Communicator& ranks;
  const Workspace& space;
  const BlockPool& pool;
  const StackInput& input;
  SumLane* lane = nullptr;
};

}  // namespace lockstep
