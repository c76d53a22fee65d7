#pragma once

// Checks of `LatentKernels` against float64.

#include <optional>
#include <vector>

#include "kernels/check/attention_check.h"

namespace lockstep {

struct PrepareHeadsCase {
  int tokens = 5;
  int heads = 1;
  int width = 40;
  int normed = 0;
  bool centred = false;
  int pairs = 0;
  int first_turned = 0;
  bool adjacent = false;
  /// The head goes to a cache, by default of the weight type, and token 1 has no slot.
  bool cached = false;
  std::optional<DType> cache_type;
};

struct MultiplyHeadsCase {
  int tokens = 0;
  int heads = 0;
  int inputs = 0;
  int outputs = 0;
  int gap = 8;  ///< Unused elements after each head.
};

/// The inputs are small whole numbers, so every score is exact and many are tied.
struct ChooseKeysCase {
  /// One with no queries still has a row, as in a padded batch.
  std::vector<SequenceShape> sequences;
  int heads = 3;
  int head_dim = 32;
  int limit = 20;
  int tokens_a_turn = 1000;
  std::optional<DType> cache_type;
  /// This row's weights are NaN. It may choose any of its keys, and the others are not affected.
  int spoilt_row = -1;
};

CheckResult check_prepare_heads(Backend& backend, const PrepareHeadsCase& shape);
CheckResult check_multiply_heads(Backend& backend, const MultiplyHeadsCase& shape);
CheckResult check_choose_keys(Backend& backend, const ChooseKeysCase& shape);

}  // namespace lockstep
