#pragma once

#include <vector>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

struct SampleCaseRow {
  Values logits;
  SampleRow settings;  ///< The check fills in where the adjustments, mask and best tokens are.
  std::vector<TokenAdjustment> adjustments;
  std::vector<bool> allowed;  ///< One for each token, or empty for no mask.
};

struct SampleCase {
  std::vector<SampleCaseRow> rows;  ///< All with as many logits.
  std::vector<int32_t> previous_tokens;
  int gap = 0;
};

/// Rows that cross every setting, at random.
SampleCase random_sample_case(int rows, int vocabulary, int seed);

/// The result's values are each row's token and, if it asked for one, its log-probability.
CheckResult check_sample(Backend& backend, const SampleCase& shape);

}  // namespace lockstep
