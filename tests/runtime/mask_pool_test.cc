#include "runtime/engine/mask_pool.h"

#include <gtest/gtest.h>

#include <future>

namespace lockstep {
namespace {

/// Its masks allow token 0, once `opened` is.
class Gated : public Grammar {
 public:
  explicit Gated(std::shared_future<void> opened) : opened_(std::move(opened)) {}

  std::unique_ptr<Matcher> start(std::span<const TokenId>, bool) const override {
    ++started;
    opened_.wait();
    return std::make_unique<First>();
  }

  mutable std::atomic<int> started = 0;

 private:
  struct First : Matcher {
    void fill_mask(std::span<uint32_t> words) override { words[0] = 1; }
    bool accept(TokenId) override { return true; }
    bool complete() const override { return false; }
  };
  std::shared_future<void> opened_;
};

std::shared_ptr<TokenMask> run_mask(MaskPool& pool, RequestId id, std::shared_ptr<Gated> grammar) {
  auto mask =
      std::make_shared<TokenMask>(Task{.id = id, .grammar = std::move(grammar), .vocab_size = 1});
  mask->request();
  pool.run(mask);
  return mask;
}

TEST(MaskPool, ManyStuckMasksOfOneRequestHoldUpNoOtherAndAreDroppedWithIt) {
  std::promise<void> stuck;
  std::promise<void> open;
  open.set_value();
  const auto slow = std::make_shared<Gated>(stuck.get_future());
  MaskPool pool;
  std::vector<std::shared_ptr<TokenMask>> choices;
  while (choices.size() < 16) choices.push_back(run_mask(pool, 1, slow));
  const auto quick = run_mask(pool, 2, std::make_shared<Gated>(open.get_future()));
  while (!quick->ready() || slow->started == 0) pool.await_any();
  pool.await_quick({});
  EXPECT_EQ(quick->words()[0], 1);
  EXPECT_FALSE(choices.front()->ready());

  choices.erase(choices.begin(), choices.end() - 1);
  stuck.set_value();
  while (!choices.back()->ready()) pool.await_any();
  EXPECT_EQ(slow->started, 2);
}

}  // namespace
}  // namespace lockstep
