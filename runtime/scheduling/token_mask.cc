#include "runtime/scheduling/token_mask.h"

#include <algorithm>
#include <optional>

#include "core/arithmetic.h"

namespace lockstep {

TokenMask::TokenMask(const Task& task)
    : group_(task.group_id()),
      grammar_(task.grammar),
      end_tokens_(task.end_tokens),
      begins_text_(task.begins_text()),
      vocab_size_(task.vocab_size) {}

void TokenMask::accept(TokenId token) {
  unmatched_.push_back(token);
  offer({}, 0);
  state_ = State::stale;
}

void TokenMask::offer(std::span<const TokenId> drafts, int forced) {
  offered_.assign(drafts.begin(), drafts.end());
  most_forced_ = forced;
}

std::span<const uint32_t> TokenMask::words(int drafted) const {
  const size_t size = ceil_div(vocab_size_, 32);
  return words_.empty() ? std::span(words_) : std::span(words_).subspan(drafted * size, size);
}

void TokenMask::add_mask() {
  const size_t size = ceil_div(vocab_size_, 32);
  words_.resize(words_.size() + size);
  matcher_->fill_mask(std::span(words_).last(size));
}

void TokenMask::follow_drafts() {
  bool follows = true;
  for (int index = 0;; ++index) {
    follows = follows && index < std::ssize(offered_) && allows(words(index), offered_[index]);
    std::optional<TokenId> next;
    if (follows) {
      next = offered_[index];
    } else if (index < most_forced_) {
      next = matcher_->forced_token(words(index));
    }
    if (!next || std::ranges::binary_search(end_tokens_, *next) || !matcher_->try_token(*next))
      break;
    drafts_.push_back(*next);
    add_mask();
  }
  matcher_->end_trial();
}

bool TokenMask::request() {
  State stale = State::stale;
  return state_.compare_exchange_strong(stale, State::requested);
}

void TokenMask::compute() noexcept {
  try {
    if (!matcher_) matcher_ = grammar_->start(end_tokens_, begins_text_);
    for (const TokenId token : unmatched_) matcher_->accept(token);
    unmatched_.clear();
    words_.clear();
    drafts_.clear();
    add_mask();
    complete_ = matcher_->complete();
    follow_drafts();
  } catch (const std::exception&) {
    // With no token allowed, this request fails and the others go on.
    words_.clear();
    drafts_.clear();
    complete_ = false;
  }
  state_.store(State::ready, std::memory_order_release);
}

}  // namespace lockstep
