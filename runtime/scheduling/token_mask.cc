#include "runtime/scheduling/token_mask.h"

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
  state_ = State::stale;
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
    words_.resize(ceil_div(vocab_size_, 32));
    matcher_->fill_mask(words_);
    complete_ = matcher_->complete();
  } catch (const std::exception&) {
    // With no token allowed, this request fails and the others go on.
    words_.clear();
    complete_ = false;
  }
  state_.store(State::ready, std::memory_order_release);
}

}  // namespace lockstep
