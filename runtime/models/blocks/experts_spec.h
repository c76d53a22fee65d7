#pragma once

#include "parallel/weights/expert_weights.h"
#include "runtime/models/blocks/specs.h"

namespace lockstep {

/// How a token's experts are chosen, and weighted. Ties go to the lower index.
struct RouterSpec {
  std::string name = "mlp.gate";
  bool bias = false;
  bool sigmoid = false;     ///< Each expert is scored alone, and not by a softmax over all.
  std::string choice_bias;  ///< A tensor with no `.weight`. It moves the choice, not the weights.
  /// The choice is among the best `kept_groups` of so many runs of experts.
  int groups = 1;
  int kept_groups = 1;
  bool groups_by_two = false;  ///< A group counts for the sum of its best two, and not its best.
  bool renormalise = true;     ///< The chosen weights are made to add up to 1.
  float scale = 1;             ///< Then multiplies them.
  std::string expert_scales;   ///< A tensor with no `.weight`, which multiplies them too.
  /// A tensor with no `.weight`. With it the router reads `rms_norm(residual) * it * input_gain`.
  std::string input_scale;
  float input_gain = 1;
};

/// A mixture of experts: each token passes through `active` of `count` MLPs.
struct ExpertsSpec {
  int count = 0;
  int active = 0;
  int width = 0;
  std::string norm;
  std::string post_norm;
  RouterSpec router;
  ExpertNames names;
  Activation activation = Activation::silu;
  bool bias = false;
  /// Above 0, gpt-oss's activation replaces that: `(u + 1) * g * sigmoid(swiglu_alpha * g)`, where
  /// g is at most the limit and u is within it.
  float swiglu_limit = 0;
  float swiglu_alpha = 1.702F;
  /// With this norm, the routed experts read the residual through it, and not the block's input.
  std::string input_norm;

  /// Every token passes through this too, unless its width is 0. It has no norms or biases.
  MlpSpec shared;
  std::string shared_gate;  ///< A projection to one number, whose sigmoid multiplies that.

  /// Above 0, the routed experts work at this size, between two projections that have no biases.
  int latent_size = 0;
  std::string to_latent;
  std::string from_latent;

  std::string numbers() const {
    return fmt::format("experts {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", count,
                       active, width, router.sigmoid, router.groups, router.kept_groups,
                       router.groups_by_two, router.renormalise, router.scale, router.input_gain,
                       names.up.empty(), static_cast<int>(activation), bias, swiglu_limit,
                       swiglu_alpha, shared.numbers(), shared_gate.empty(), latent_size);
  }
};

/// Its `project` does all of the work, and overwrites the workspace's `expanded` and `mixed` only
/// if there is a shared expert or a latent size.
std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const BlockSite& site);

}  // namespace lockstep
