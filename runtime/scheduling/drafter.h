#pragma once

#include <lockstep/tokenizer.h>

#include <array>
#include <span>
#include <vector>

#include "kernels/sample_args.h"

namespace lockstep {

/// What drafts cost a sequence, in units of the time that a step takes without them.
struct DraftPrice {
  double each = 0;
  double any = 0;  ///< Once, if there are any.
  int few = 0;
  double many = 0;  ///< Once, if there are more than `few`.
};

/// One sequence's guesses at its next tokens, and how such guesses have fared. From those it says
/// how many are worth verifying.
class Drafter {
 public:
  /// Where a guess comes from. A kind above these is text lookup's: how many tokens had matched.
  static constexpr int kModel = 0;
  static constexpr int kGrammar = -1;

  /// How many of `most` guesses, the first of which is of `kind`, give the most tokens for the
  /// time.
  int worth(int kind, int most, const DraftPrice& price);
  /// Sets the guesses, of which the first `drafts` are to be verified.
  void guess(std::vector<TokenId> tokens, int kind, int drafts);
  std::span<const TokenId> drafts() const { return std::span(guesses_).first(drafts_); }
  /// Scores the guesses against the tokens that came, and drops them. Those that were not verified
  /// count too. `verified` has a grammar's own among them.
  void learn(std::span<const ScoredToken> generated, std::span<const TokenId> verified);

 private:
  /// Recent outcomes weigh the most.
  struct Record {
    float hits = 0;
    float tries = 0;

    void fade();
    void add(bool hit);
  };

  /// The place in `records_` of the guess that is `index` after one of `kind`.
  static int slot(int kind, int index);
  double chance(int place) const;

  std::vector<TokenId> guesses_;
  int kind_ = kModel;
  int drafts_ = 0;
  std::array<Record, 9> records_;
};

}  // namespace lockstep
