#pragma once

// Each runs one of `ExpertKernels`' operations on made-up numbers, against float64.

#include <vector>

#include "kernels/check/check_result.h"
#include "kernels/expert_kernels.h"

namespace lockstep {

/// The logits are coarse, so many of them tie.
struct RouteCase {
  int tokens = 0;
  int experts = 0;
  int active = 0;
  bool sigmoid = false;  ///< With a choice bias, and groups that count for their best two.
  int groups = 1;
  int kept_groups = 1;
  bool renormalise = false;
  bool scaled = false;
  bool shared_gate = false;
  int padding = 0;  ///< So many of the last tokens.
  int spoilt = -1;  ///< A token whose logits are NaN.
};
CheckResult check_route(Backend& backend, const RouteCase& shape);

/// The second token chooses no experts, and its input is NaN.
struct ExpertsCase {
  int tokens = 0;
  int size = 0;
  std::vector<int> widths;
  int per_token = 1;
  bool gated = true;  ///< By SiLU. Without a gate, the activation is the square of ReLU.
  float swiglu_limit = 0;
  bool bias = false;
  bool accumulate = false;
  Quantization quantization = Quantization::none;
  /// In place of that, for the first so many experts. One that is not stored stands for floats.
  std::vector<WeightForm> forms;
};
CheckResult check_experts(Backend& backend, const ExpertsCase& shape);

}  // namespace lockstep
