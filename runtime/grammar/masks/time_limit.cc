#include "runtime/grammar/masks/time_limit.h"

#include <algorithm>
#include <chrono>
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
    masks_.charge_since(start);
  }

  bool accept(TokenId token) override {
    const nanoseconds start = thread_time();
    const bool accepted = inner_->accept(token);
    tokens_.charge_since(start);
    return accepted;
  }

  bool complete() const override { return inner_->complete(); }

 private:
  std::unique_ptr<Matcher> inner_;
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
