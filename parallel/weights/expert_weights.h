#pragma once

// Which rank holds which columns of an expert, and how it reads them from a checkpoint.

#include <string>

#include "kernels/expert_kernels.h"
#include "parallel/weights/weights.h"

namespace lockstep {

/// Deals out (expert, unit) pairs. Whole experts make larger products, but where a rank would have
/// few, slices keep all ranks busy whichever are chosen. No bits depend on which it is.
struct ExpertDeal {
  int experts = 0;
  int width = 0;
  int ranks = 1;

  /// Among how many ranks an expert is shared. They follow each other, from its first.
  int parts() const;
  int first_rank(int expert) const;
  Range columns(int expert, int rank) const;
};

/// A checkpoint has a tensor for each expert, or one for all. If both are named, either is read.
struct ExpertNames {
  /// `PREFIX.N.GATE.weight`, and so on.
  std::string prefix = "mlp.experts";
  std::string gate = "gate_proj";  ///< Goes through the activation.
  std::string up = "up_proj";      ///< Multiplies the result. Ungated experts have none.
  std::string down = "down_proj";
  /// Tensors with no `.weight`: [experts, 2 * width, hidden] with the gate first (or just the gate)
  /// and [experts, hidden, width], or both transposed. Their biases have `_bias` after the name.
  std::string fused_in = "mlp.experts.gate_up_proj";
  std::string fused_down = "mlp.experts.down_proj";
  bool interleaved = false;    ///< In `fused_in`, the gate and the up projection take turns.
  bool usually_fused = false;  ///< Which of the two a checkpoint that has neither is said to lack.
};

/// A layer's experts in a checkpoint, under their whole names.
struct StoredExperts {
  ExpertNames names;
  int count = 0;
  int width = 0;
  int size = 0;  ///< Of their inputs and their outputs.
  bool bias = false;
  bool alone = false;  ///< One MLP, for which `gate`, `up` and `down` are whole names.

  /// What these columns of an expert will be, as far as the settings tell. It has no readers.
  ExpertSource plan(const WeightFormat& format, int expert, Range columns) const;
  /// Reads only these columns of an expert. The down projection's bias goes with column 0.
  ExpertSource open(const WeightLoader& loader, int expert, Range columns) const;
};

}  // namespace lockstep
