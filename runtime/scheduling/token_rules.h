#pragma once

#include <lockstep/tokenizer.h>

#include <limits>
#include <map>
#include <span>
#include <vector>

namespace lockstep {

/// The bias that forbids a token.
inline constexpr float kForbidden = -std::numeric_limits<float>::infinity();

/// What a model's generation settings say of single tokens, as `transformers` applies them.
struct TokenRules {
  /// Added to the last token's logit wherever the others have just come.
  struct Bias {
    std::vector<TokenId> tokens;
    float bias = 0;
  };

  std::vector<Bias> biases;
  std::vector<TokenId> suppressed_first;  ///< These do not begin an answer.
  int no_repeat_ngram_size = 0;           ///< Unless the request has its own.
  int encoder_no_repeat_ngram_size = 0;
  bool reads_history = false;  ///< Whether a bias or the encoder's rule looks at earlier tokens.
};

struct Task;

/// The biases that the rules give the token at `position`. If the task reads its history, `tokens`
/// has all before that one.
std::map<TokenId, float> rule_biases(const Task& task, std::span<const TokenId> tokens,
                                     int position);

}  // namespace lockstep
