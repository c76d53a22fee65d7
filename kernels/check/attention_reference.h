#pragma once

// Attention written plainly, in float64, sharing no code with any kernel.

#include <limits>
#include <span>

#include "kernels/attention_args.h"
#include "kernels/check/check_result.h"

namespace lockstep {

/// One query of one head, and the keys that it may see.
struct ReferenceRow {
  std::span<const double> query;   ///< [head_dim]
  std::span<const double> keys;    ///< [key_len, head_dim]
  std::span<const double> values;  ///< [key_len, head_dim]
  int position = 0;
  double scale = 1;
  double softcap = 0;
  double slope = 0;
  std::span<const double> relative_bias;  ///< [2 * radius + 1], or empty.
  int window_left = -1;
  int window_right = -1;
  std::span<const double> mask;  ///< [key_len] or longer, or empty.
  BlockSparsity sparsity;
  int head = 0;  ///< Global, for the sparse pattern.
  int kv_head = 0;
  double sink = -std::numeric_limits<double>::infinity();
  /// Only these keys count, which is what one partition sees.
  int first_key = 0;
  int end_key = std::numeric_limits<int>::max();

  bool keeps(int key) const;
};

struct SoftmaxState {
  double max_score = -std::numeric_limits<double>::infinity();
  double exp_sum = 0;
  Values output;

  double log_sum_exp() const;
};

/// With a type other than float64, rounds where a plain implementation in that type would.
SoftmaxState attend_reference(const ReferenceRow& row, DType type = DType::float64);

/// The error that attention may have: twice that of a plain implementation, plus 1e-5.
class AttentionBound {
 public:
  explicit AttentionBound(DType type) : type_(type) {}
  /// Returns the exact result for `row`, and notes how far off a plain implementation is.
  SoftmaxState add(const ReferenceRow& row);
  double value() const { return 2 * plain_error_ + 1e-5; }
  /// For scores, and their log-sum-exp. These stay in float32 whatever the inputs are.
  static double for_score(double score);

 private:
  DType type_;
  double plain_error_ = 0;
};

}  // namespace lockstep
