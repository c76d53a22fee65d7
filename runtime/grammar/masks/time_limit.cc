#include "runtime/grammar/masks/time_limit.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "runtime/grammar/budget.h"

namespace lockstep::grammar {
namespace {

using std::chrono::nanoseconds;

// CPU time for one kind of call. What a call takes beyond its share comes from a reserve.
class Allowance {
 public:
  explicit Allowance(nanoseconds share) : share_(share) {}

  void charge_since(nanoseconds start) {
    left_ = std::min(reserve, left_ + share_ - (thread_time() - start));
    if (left_.count() < 0) {
      refuse("the grammar reads this text in too many ways to keep up; make it unambiguous");
    }
  }

 private:
  static constexpr nanoseconds reserve = std::chrono::seconds(1);

  nanoseconds share_;
  nanoseconds left_ = reserve;
};

class LimitedMatcher final : public Matcher {
 public:
  explicit LimitedMatcher(std::unique_ptr<Matcher> inner) : inner_(std::move(inner)) {}

  void fill_mask(std::span<uint32_t> words) override {
    const nanoseconds start = thread_time();
    inner_->fill_mask(words);
    latest_mask_ = thread_time() - start;
    if (!trial_start_) masks_.charge_since(start);
  }

  bool accept(TokenId token) override {
    const nanoseconds start = thread_time();
    const bool accepted = inner_->accept(token);
    tokens_.charge_since(start);
    return accepted;
  }

  bool complete() const override { return inner_->complete(); }

  // Drafts never fail a request, or make its mask late: they stop once their time is up.
  bool try_token(TokenId token) override {
    const nanoseconds now = thread_time();
    if (!trial_start_) trial_start_ = now - latest_mask_;
    return now - *trial_start_ + latest_mask_ < trial_time && inner_->try_token(token);
  }

  void end_trial() override {
    trial_start_.reset();
    inner_->end_trial();
  }

  std::optional<TokenId> forced_token(std::span<const uint32_t> words) const override {
    return inner_->forced_token(words);
  }

 private:
  static constexpr nanoseconds trial_time = std::chrono::microseconds(1500);

  std::unique_ptr<Matcher> inner_;
  nanoseconds latest_mask_{};
  std::optional<nanoseconds> trial_start_;
  Allowance masks_{std::chrono::milliseconds(200)};
  Allowance tokens_{std::chrono::milliseconds(2)};
};

class LimitedGrammar final : public Grammar {
 public:
  explicit LimitedGrammar(std::shared_ptr<const Grammar> inner) : inner_(std::move(inner)) {}

  std::unique_ptr<Matcher> start(std::span<const TokenId> end_tokens,
                                 bool begins_text) const override {
    return std::make_unique<LimitedMatcher>(inner_->start(end_tokens, begins_text));
  }

 private:
  std::shared_ptr<const Grammar> inner_;
};

}  // namespace

std::shared_ptr<const Grammar> with_time_limit(std::shared_ptr<const Grammar> grammar) {
  return std::make_shared<LimitedGrammar>(std::move(grammar));
}

}  // namespace lockstep::grammar
