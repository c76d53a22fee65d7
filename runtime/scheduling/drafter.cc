#include "runtime/scheduling/drafter.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

/// The shortest match of each of text lookup's records, which follow a grammar's and a model's.
constexpr std::array kMatches = {1, 2, 3, 4, 6, 10, 20};
/// The share of each kind's guesses that is taken to be right before any is scored, and how many
/// outcomes that belief counts for.
constexpr std::array kPriors = {0.8, 0.75, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.92};
constexpr double kPriorWeight = 5;
constexpr float kMemory = 0.98F;

}  // namespace

void Drafter::Record::fade() {
  hits *= kMemory;
  tries *= kMemory;
}

void Drafter::Record::add(bool hit) {
  fade();
  hits += hit ? 1 : 0;
  tries += 1;
}

int Drafter::slot(int kind, int index) {
  if (kind <= kModel) return kind - kGrammar;
  return 1 + static_cast<int>(std::ranges::upper_bound(kMatches, kind + index) - kMatches.begin());
}

double Drafter::chance(int place) const {
  const Record& record = records_[place];
  return (record.hits + kPriorWeight * kPriors[place]) / (record.tries + kPriorWeight);
}

int Drafter::worth(int kind, int most, const DraftPrice& price) {
  if (price.each == 0 && price.any == 0) return most;
  int best = 0;
  double best_speed = 1;
  double all_right = 1;
  double tokens = 1;
  for (int count = 1; count <= most; ++count) {
    all_right *= chance(slot(kind, count - 1));
    tokens += all_right;
    const double once = price.any + (count > price.few ? price.many : 0);
    const double speed = tokens / (1 + once + count * price.each);
    if (speed <= best_speed) continue;
    best = count;
    best_speed = speed;
  }
  // Only lookups are scored without being verified. The others get another try as they fade.
  if (best == 0 && kind <= kModel) records_[slot(kind, 0)].fade();
  return best;
}

void Drafter::guess(std::vector<TokenId> tokens, int kind, int drafts) {
  guesses_ = std::move(tokens);
  kind_ = kind;
  drafts_ = drafts;
}

void Drafter::learn(std::span<const ScoredToken> generated, std::span<const TokenId> verified) {
  bool follows = true;
  for (int index = 0; index < std::ssize(generated); ++index) {
    follows = follows && index < std::ssize(guesses_);
    const bool drafted = follows && index < drafts_;
    if (index < std::ssize(verified) && (!drafted || verified[index] != guesses_[index])) {
      records_[slot(kGrammar, 0)].add(verified[index] == generated[index].token);
    }
    if (!follows) continue;
    follows = guesses_[index] == generated[index].token;
    records_[slot(kind_, index)].add(follows);
  }
  guesses_.clear();
  drafts_ = 0;
}

}  // namespace lockstep
