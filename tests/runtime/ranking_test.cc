#include "runtime/trials/ranking.h"

#include <gmock/gmock.h>

#include <utility>
#include <vector>

namespace lockstep::trials {
namespace {

using enum Implementation;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr Operation kProduct = Operation::quantized_product;

class Ranker : public testing::Test {
 protected:
  Ranker() { choices.set(kProduct, {own, cublaslt, plain, cublaslt_fp8}); }

  void add(int uses, std::vector<Finding> findings) {
    tasks.push_back({{.operation = kProduct}, uses, std::move(findings), true});
  }
  Outcome rank() { return rank_implementations(tasks, choices).at(0); }
  const Ranking& ranking(int rows) const { return choices.ranking(kProduct, row_class(rows)); }

  Choices choices;
  std::vector<Task> tasks;
};

TEST_F(Ranker, EachClassOfRowsTakesItsFastestUnlessTheGainIsNoise) {
  add(1, {{own, {1, 2, 9}}, {cublaslt, {3, 1.99, 3}}, {cublaslt_fp8, {0, 0, 2}}});
  EXPECT_THAT(rank().choice, HasSubstr("for more rows cuBLASLt FP8, then cuBLASLt (1.50 x"));
  EXPECT_THAT(ranking(1), ElementsAre(own, cublaslt, plain, none));
  EXPECT_THAT(ranking(100), ElementsAre(own, cublaslt, plain, none));
  EXPECT_THAT(ranking(1000), ElementsAre(cublaslt_fp8, cublaslt, own, plain));
}

TEST_F(Ranker, AShapeCountsAsOftenAsItIsUsed) {
  add(32, {{own, {2}}, {cublaslt, {1}}});
  add(1, {{own, {1}}, {cublaslt, {20}}});
  rank();
  EXPECT_EQ(ranking(1)[0], cublaslt);
}

TEST_F(Ranker, DecliningTheCostlyShapesGainsNothing) {
  add(1, {{own, {100}}, {cublaslt, {0}}});
  add(1, {{own, {10}}, {cublaslt, {20}}});
  EXPECT_THAT(rank().choice, HasSubstr("cuBLASLt FP8 is not used"));
  EXPECT_THAT(ranking(1), ElementsAre(own, cublaslt, plain, none));
}

TEST_F(Ranker, OneFaultDropsAnImplementationForAllShapesAndRows) {
  add(1, {{own, {1, 1, 1}}, {cublaslt, {5, 5, 5}}});
  add(1, {{own, {}, true, "it is wrong"}, {cublaslt, {5, 5, 5}}});
  EXPECT_THAT(rank().dropped, ElementsAre("own is dropped, since it is wrong"));
  for (const int rows : {1, 100, 1000})
    EXPECT_THAT(ranking(rows), ElementsAre(cublaslt, plain, none, none));
}

TEST_F(Ranker, NothingIsPromotedWhileAShapeIsUnchecked) {
  add(1, {{own, {9}}, {cublaslt_fp8, {1}}});
  tasks.push_back({{.operation = kProduct}});
  EXPECT_THAT(rank().choice, HasSubstr("not checked"));
  EXPECT_THAT(ranking(1), ElementsAre(own, cublaslt, plain, none));
}

TEST_F(Ranker, FixedChoicesKeepTheirOrderAndHaveNoFallback) {
  choices.set(kProduct, {own, cublaslt});
  choices.fixed = true;
  add(1, {{own, {9}}, {cublaslt, {1}}});
  rank();
  EXPECT_EQ(ranking(1)[0], own);
  add(1, {{own, {}, true, "it hangs"}, {cublaslt, {}, true, "it is wrong"}});
  EXPECT_THAT([&] { rank(); }, testing::ThrowsMessage<Error>(HasSubstr("since it hangs")));
}

}  // namespace
}  // namespace lockstep::trials
