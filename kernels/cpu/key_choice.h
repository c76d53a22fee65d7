#pragma once

// The parts of `LatentKernels::choose_keys` that are the same for every instruction set.

#include <span>
#include <vector>

#include "kernels/latent_kernels.h"

namespace lockstep::cpu {

struct TokenPlace {
  int row = 0;
  int sequence = 0;
  int keys = 0;    ///< Those up to its own.
  int scored = 0;  ///< The same, or 0 if it keeps them all.
  float* scores = nullptr;
};

/// Deals a batch's tokens into turns whose scores fit in the scratch memory.
class KeyChoice {
 public:
  KeyChoice() { turn_.reserve(kUsualTokens); }

  /// Gives every row a span with no query, too.
  void start(const ChooseKeysArgs& args);
  /// Whether there is another.
  bool next_turn();

  std::span<const TokenPlace> turn() const { return turn_; }
  int most_scored() const { return most_scored_; }

 private:
  static constexpr size_t kUsualTokens = 1024;

  const ChooseKeysArgs* args_ = nullptr;
  int sequence_ = 0;
  int query_ = 0;
  std::vector<TokenPlace> turn_;
  int most_scored_ = 0;
};

/// Writes a token's span and slots, once its scores are there.
void write_choice(const ChooseKeysArgs& args, const TokenPlace& token);

}  // namespace lockstep::cpu
