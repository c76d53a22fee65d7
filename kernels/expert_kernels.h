#pragma once

// The operations of a mixture of experts. Every pointer in their arguments is to device memory.

#include <algorithm>
#include <vector>

#include "kernels/backend.h"

namespace lockstep {

/// A GPU holds a token's scores in shared memory, and its choices in the lanes of a warp.
inline constexpr int kMostExperts = 1024;
inline constexpr int kMostActiveExperts = 32;

struct ExpertChoice {
  int32_t expert = 0;  ///< Negative for none.
  float weight = 0;
};

/// Chooses each token's experts, the best first. Ties go to the lower index, and NaN comes last.
struct RouteArgs {
  Rows logits;  ///< float32, with a column for each expert.
  int active = 0;
  /// A score is the sigmoid of its logit, and not a softmax over all. Only then may there be a
  /// `choice_bias`, which is added for the choice alone, or `groups_by_two`.
  bool sigmoid = false;
  const float* choice_bias = nullptr;
  /// The choice is among the best `kept_groups` of so many runs of experts.
  int groups = 1;
  int kept_groups = 1;
  bool groups_by_two = false;  ///< A group counts for the sum of its best two, and not its best.
  bool renormalise = false;    ///< The chosen scores are divided by their sum.
  float scale = 1;
  const float* expert_scales = nullptr;  ///< Optional.
  /// After each row of logits is one more. Its sigmoid weighs one more choice: the expert whose
  /// number is the width of `logits`.
  bool shared_gate = false;
  /// Optional, one for each token. One that has no queries is padding, and chooses no experts.
  const SequenceSpan* sequences = nullptr;
  ExpertChoice* choices = nullptr;  ///< [tokens, active + shared_gate]
  uint32_t* counts = nullptr;       ///< Each choice of a routed expert adds 1 to that one's.
};

/// A gated expert's first projection has this many rows of the gate, then the same rows of the up
/// projection, and so on. The last two runs may be short.
inline constexpr int kGateRun = 64;

/// One rank's columns of one expert, which make an MLP of their own.
struct ExpertSource {
  MatrixSource in;
  MatrixSource down;             ///< Its `unit` is above 0.
  std::vector<float> in_bias;    ///< May be empty.
  std::vector<float> down_bias;  ///< Only one rank may have it.
};

/// A layer's experts, which a back end opens one at a time. Their forms may differ.
struct ExpertsSource {
  std::vector<int> widths;  ///< How many columns of each expert this rank has, which may be 0.
  int size = 0;             ///< Of their inputs and their outputs.
  bool gated = true;
  DType type = DType::float32;  ///< The back end's weight type.
  int unit = 0;
  std::function<ExpertSource(int expert)> open;
};

/// In the layout of the back end that packed them.
class ExpertWeights {
 public:
  virtual ~ExpertWeights() = default;
};

/// Some of an expert's choices, as a run of `ExpertArgs::order`.
struct ExpertTile {
  int32_t expert = 0;
  int32_t first = 0;
  int32_t count = 0;

  /// No back end cuts an expert's choices into shorter runs.
  static constexpr int kLeastRows = 16;
  static constexpr int64_t most(int64_t choices, int experts) {
    return std::min(choices, choices / kLeastRows + experts);
  }
};

/// `out` is the sum, over each token's choices, of the weight times this rank's part of the expert.
/// The weight multiplies the activated columns, so each unit's sum has it before that is rounded.
struct ExpertArgs {
  Rows in;  ///< In the activation type.
  const ExpertWeights* weights = nullptr;
  const ExpertChoice* choices = nullptr;
  int per_token = 0;
  Activation activation = Activation::silu;
  /// Above 0, in place of that: `(u + 1) * g * sigmoid(swiglu_alpha * g)`, where the gate g is at
  /// most the limit and u is within it.
  float swiglu_limit = 0;
  float swiglu_alpha = 0;
  Rows out;  ///< In the partial type.
  bool accumulate = false;

  // Scratch memory. The first three have a row for each choice.
  int32_t* order = nullptr;
  Rows activated;  ///< In the activation type, and as wide as any expert here.
  Rows results;    ///< Like `out`. Sums in float64 are exact in any order, and need none.
  ExpertTile* tiles = nullptr;  ///< `ExpertTile::most` of them.
};

class ExpertKernels {
 public:
  virtual ~ExpertKernels() = default;

  /// Has finished with `source` when it returns.
  virtual std::unique_ptr<ExpertWeights> pack(const ExpertsSource& source) = 0;
  virtual void route(const RouteArgs& args) = 0;
  virtual void run(const ExpertArgs& args) = 0;
};

}  // namespace lockstep
