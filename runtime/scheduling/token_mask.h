#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "runtime/scheduling/task.h"

namespace lockstep {

/// The tokens that a grammar allows one choice next. Working that out can be slow, so another
/// thread may do it, and may outlast the choice.
class TokenMask {
 public:
  explicit TokenMask(const Task& task);

  /// Not between `request` and `ready`.
  void accept(TokenId token);
  /// Right after `accept`: `compute` will go on through as many of these as the grammar allows, and
  /// then through the tokens that it forces, while there are fewer than `forced` in all.
  void offer(std::span<const TokenId> drafts, int forced);
  /// Whether it now falls to the caller to have `compute` run.
  bool request();
  /// On any thread. If it fails, no token is allowed.
  void compute() noexcept;
  bool ready() const { return state_.load(std::memory_order_acquire) == State::ready; }

  std::span<const TokenId> drafts() const { return drafts_; }
  /// After so many of those. Empty after a failure.
  std::span<const uint32_t> words(int drafted = 0) const;
  /// Whether the text so far is a whole answer.
  bool complete() const { return complete_; }
  RequestId group() const { return group_; }

 private:
  enum class State { stale, requested, ready };

  void add_mask();
  void follow_drafts();

  RequestId group_;
  std::shared_ptr<const Grammar> grammar_;
  std::vector<TokenId> end_tokens_;
  bool begins_text_;
  int vocab_size_;

  std::atomic<State> state_ = State::stale;
  std::unique_ptr<Matcher> matcher_;
  std::vector<TokenId> unmatched_;  ///< Generated, and not yet given to the matcher.
  std::vector<TokenId> offered_;
  int most_forced_ = 0;
  std::vector<TokenId> drafts_;
  std::vector<uint32_t> words_;  ///< One mask, and one more for each draft.
  bool complete_ = false;
};

inline bool allows(std::span<const uint32_t> mask, TokenId token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}

/// Has a mask computed, now or later.
using MaskRunner = std::function<void(const std::shared_ptr<TokenMask>&)>;

}  // namespace lockstep
