// Which kernels each kind of chip takes, whatever this one is.

#include "kernels/cpu/instruction_sets.h"

#include <gmock/gmock.h>
#include <lockstep/error.h>

#include <cstdlib>
#include <optional>
#include <string>

namespace lockstep::cpu {
namespace {

using testing::ElementsAre;

constexpr Chip kZen3{.avx2 = true};
constexpr Chip kZen4{.avx2 = true, .avx512 = true, .avx512_vnni = true, .avx512_bf16 = true};
constexpr Chip kIceLake{.avx2 = true, .avx512 = true, .avx512_vnni = true, .is_intel = true};
constexpr Chip kCooperLake{.avx2 = true, .avx512 = true, .avx512_bf16 = true, .is_intel = true};
constexpr Chip kSapphireRapids{
    .avx2 = true, .avx512 = true, .avx512_bf16 = true, .amx = true, .is_intel = true};

class Choice : public testing::Test {
 protected:
  void SetUp() override {
    if (const char* set = std::getenv(kVariable)) before_ = set;
    unsetenv(kVariable);
    if (supported_instruction_sets(kZen3).size() == 1) {
      GTEST_SKIP() << "this machine has no x86 kernels";
    }
  }
  void TearDown() override {
    before_ ? setenv(kVariable, before_->c_str(), 1) : unsetenv(kVariable);
  }

  InstructionSet choose(const Chip& chip, DType type, const std::string& name = {}) {
    return choose_instruction_set(name, type, {chip, [this] {
                                                 ++requests;
                                                 return grants_amx;
                                               }});
  }
  std::vector<std::string> usable(const Chip& chip, const std::string& name = {}) {
    return instruction_sets_from(choose(chip, DType::bfloat16, name), chip);
  }

  static constexpr const char* kVariable = "LOCKSTEP_CPU_ISA";
  bool grants_amx = true;
  int requests = 0;

 private:
  std::optional<std::string> before_;
};

TEST_F(Choice, Bfloat16WeightsTakeBfloat16ProductsWhereThoseAreQuicker) {
  EXPECT_EQ(choose(kZen4, DType::bfloat16).name, "avx512bf16");
  EXPECT_TRUE(choose(kZen4, DType::bfloat16).rounds_matmul_inputs);
  const InstructionSet amx = choose(kSapphireRapids, DType::bfloat16);
  EXPECT_EQ(amx.name, "amxbf16");
  EXPECT_TRUE(amx.rounds_matmul_inputs && amx.has_amx);
  EXPECT_EQ(choose(kCooperLake, DType::bfloat16).name, "avx512");
  EXPECT_EQ(choose(kIceLake, DType::bfloat16).name, "avx512");
  EXPECT_EQ(choose(kZen3, DType::bfloat16).name, "avx2");
  EXPECT_EQ(choose({}, DType::bfloat16).name, "portable");
}

TEST_F(Choice, OtherWeightsAreNeverRoundedAndAskForNoAmx) {
  for (const DType type : {DType::float32, DType::float16}) {
    for (const Chip& chip : {kZen4, kCooperLake, kSapphireRapids}) {
      EXPECT_EQ(choose(chip, type).name, "avx512");
      EXPECT_FALSE(choose(chip, type).rounds_matmul_inputs);
    }
    EXPECT_EQ(choose(kSapphireRapids, type, "amxbf16").name, "avx512");
  }
  EXPECT_EQ(requests, 0);
}

TEST_F(Choice, ANameGivesTheExactProductsBack) {
  EXPECT_FALSE(choose(kSapphireRapids, DType::bfloat16, "amx").rounds_matmul_inputs);
  EXPECT_EQ(choose(kCooperLake, DType::bfloat16, "avx512bf16").name, "avx512bf16");
  EXPECT_THROW(choose(kZen4, DType::bfloat16, "amxbf16"), Error);
  setenv(kVariable, "avx512", 1);
  EXPECT_FALSE(choose(kZen4, DType::bfloat16).rounds_matmul_inputs);
}

TEST_F(Choice, WithoutLeaveToUseAmxIntelTakesFloat32Products) {
  grants_amx = false;
  EXPECT_EQ(choose(kSapphireRapids, DType::bfloat16).name, "avx512");
  EXPECT_THROW(choose(kSapphireRapids, DType::bfloat16, "amxbf16"), Error);
}

// Rounding for AMX takes an instruction that a virtual machine may hide.
TEST_F(Choice, AmxAloneDoesNotRound) {
  Chip chip = kSapphireRapids;
  chip.avx512_bf16 = false;
  EXPECT_EQ(choose(chip, DType::bfloat16).name, "amx");
}

// Unlike ranks take the first that is on every list, so the lists must have one order.
TEST_F(Choice, ARankGivesWayOnlyToSetsThatDoNotRound) {
  EXPECT_THAT(usable(kSapphireRapids), ElementsAre("amxbf16", "amx", "avx512", "avx2", "portable"));
  EXPECT_THAT(usable(kSapphireRapids, "amx"), ElementsAre("amx", "avx512", "avx2", "portable"));
  EXPECT_THAT(usable(kSapphireRapids, "avx512bf16"), testing::ContainerEq(usable(kZen4)));
  EXPECT_THAT(usable(kZen4), ElementsAre("avx512bf16", "avx512", "avx2", "portable"));
  EXPECT_THAT(usable(kZen4, "avx512"), ElementsAre("avx512", "avx2", "portable"));
}

}  // namespace
}  // namespace lockstep::cpu
