#pragma once

#include <lockstep/tokenizer.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep {

/// Ends a choice's reasoning once it has had so many tokens. Each choice has its own copy.
class ThinkingBudget {
 public:
  /// `follow` takes each token in turn, and says whether the text is reasoning after it. `closing`
  /// spells the tag that ends it, and is not empty.
  ThinkingBudget(int tokens, bool is_open, std::vector<TokenId> closing,
                 std::function<bool(TokenId)> follow)
      : left_(tokens),
        is_open_(is_open),
        closing_(std::move(closing)),
        follow_(std::move(follow)) {}

  void add(TokenId token) {
    if (is_open_ && left_ > 0) --left_;
    // The model may have begun the tag by itself.
    closed_ = token == closing_[closed_] ? closed_ + 1 : token == closing_.front();
    closed_ %= closing_.size();
    is_open_ = follow_(token);
  }

  /// The token that must come next, if the budget is spent.
  std::optional<TokenId> forced() const {
    return is_open_ && left_ == 0 ? std::optional(closing_[closed_]) : std::nullopt;
  }

 private:
  int left_;
  bool is_open_;
  std::vector<TokenId> closing_;
  size_t closed_ = 0;  ///< How many of those the text ends with.
  std::function<bool(TokenId)> follow_;
};

}  // namespace lockstep
