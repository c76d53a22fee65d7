// The CPU keeps most bfloat16 matrices in 12 bits a weight. That must change no result.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "core/dtype.h"
#include "kernels/cpu/instruction_sets.h"

namespace lockstep::cpu {
namespace {

constexpr int kOutputs = 300;
constexpr int kInputs = 256;

float widened(uint32_t bfloat16) { return std::bit_cast<float>(bfloat16 << 16); }

/// Normal numbers that bfloat16 holds exactly.
std::vector<float> noise(int count, float deviation) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = widened(std::bit_cast<uint32_t>(normal(generator)) >> 16);
  return values;
}

/// With a weight of each sign and finite exponent among them, and a run of zeros.
std::vector<float> weights_with_outliers(float deviation) {
  std::vector<float> weights = noise(kOutputs * kInputs, deviation);
  for (uint32_t i = 0; i < 2 * 255; ++i) {
    weights[kInputs * (i % 16) + i / 16] = widened(i % 2 << 15 | i / 2 << 7 | (i * 37 + 1) % 128);
  }
  std::fill_n(weights.begin() + 64 * kInputs, 40 * kInputs, 0.0F);
  return weights;
}

class Packed {
 public:
  Packed(const InstructionSet& set, const std::vector<float>& weights, DType type)
      : kernels_(*set.kernels), context_(2, set) {
    EXPECT_TRUE(!set.has_amx || request_amx());
    const auto read = [&](int first, int count, void* to) {
      convert(&weights[first * kInputs], DType::float32, to, type, count * kInputs);
    };
    const auto before = context_.weights.take(1);
    matrix_ = kernels_.pack(context_, {kOutputs, kInputs, read}, type);
    bits_ = 8.0 * static_cast<double>(context_.weights.take(1).get() - before.get()) /
            (kOutputs * kInputs);
  }

  /// For each weight, with padding and without escapes.
  double bits() const { return bits_; }

  std::vector<double> rows() {
    std::vector<int32_t> tokens(kOutputs);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::vector<double> out(kOutputs * kInputs);
    kernels_.embed(context_, {.table = matrix_.get(),
                              .tokens = tokens.data(),
                              .out = {out.data(), DType::float64, kOutputs, kInputs, kInputs}});
    return out;
  }

  /// As bytes, so that NaN equals itself.
  std::vector<std::byte> multiply(std::vector<float> in, int unit) {
    const auto count = static_cast<int>(in.size() / kInputs);
    const DType type = unit > 0 ? DType::float64 : DType::float32;
    std::vector<std::byte> out(size_of(type) * count * kOutputs);
    kernels_.matmul(context_, {.in = {in.data(), DType::float32, count, kInputs, kInputs},
                               .weight = matrix_.get(),
                               .unit = unit,
                               .out = {out.data(), type, count, kOutputs, kOutputs}});
    return out;
  }

 private:
  const KernelTable& kernels_;
  Context context_;
  std::unique_ptr<Matrix> matrix_;
  double bits_ = 0;
};

TEST(CodedWeights, ReadBackExactly) {
  for (const float deviation : {1e-30F, 0.02F, 3.0F, 1e9F}) {
    const std::vector<float> weights = weights_with_outliers(deviation);
    for (const InstructionSet& set : supported_instruction_sets()) {
      Packed packed(set, weights, DType::bfloat16);
      EXPECT_TRUE(std::ranges::equal(packed.rows(), weights)) << set.name << " " << deviation;
      if (set.name == "portable") continue;  // It may be scalar code, which does not code.
      EXPECT_EQ(packed.bits() < 14, deviation < 1e9) << set.name << " " << deviation;
    }
  }
}

TEST(CodedWeights, AreNotUsedWhereExponentsVaryWidely) {
  std::vector<float> weights = noise(kOutputs * kInputs, 1);
  for (int i = 0; i < std::ssize(weights); ++i) weights[i] = std::ldexp(weights[i], i % 2 * -20);
  for (const InstructionSet& set : supported_instruction_sets()) {
    EXPECT_GE(Packed(set, weights, DType::bfloat16).bits(), 16) << set.name;
  }
}

TEST(CodedWeights, GiveTheBitsOfFloat32Weights) {
  const std::vector<float> weights = weights_with_outliers(0.02F);
  for (const InstructionSet& set : supported_instruction_sets()) {
    // Those sum bfloat16 weights in an order of their own.
    if (set.rounds_matmul_inputs || set.has_amx) continue;
    Packed coded(set, weights, DType::bfloat16);
    Packed plain(set, weights, DType::float32);
    for (const int rows : {1, 2, 3, 4, 8, 13, 17}) {
      // Subnormal inputs, ordinary ones, and those that overflow if they are enlarged.
      for (const float deviation : {1e-39F, 1.0F, 1e4F, 1e20F}) {
        const std::vector<float> in = noise(rows * kInputs, deviation);
        for (const int unit : {0, 64}) {
          EXPECT_TRUE(coded.multiply(in, unit) == plain.multiply(in, unit))
              << set.name << ", " << rows << " rows of " << deviation << ", unit " << unit;
        }
      }
    }
  }
}

/// The first `count` outputs of each row of a product.
std::vector<std::byte> first_outputs(const std::vector<std::byte>& product, int rows, int count) {
  const auto pitch = std::ssize(product) / rows;
  std::vector<std::byte> part;
  for (auto row = product.begin(); row != product.end(); row += pitch) {
    part.insert(part.end(), row, row + pitch / kOutputs * count);
  }
  return part;
}

// One rank may code its share of a matrix while another does not.
TEST(CodedWeights, GiveTheBitsOfPlainOnes) {
  constexpr int kShared = 128;
  const std::vector<float> weights = weights_with_outliers(0.02F);
  std::vector<float> varied = weights;
  for (int i = kShared * kInputs; i < std::ssize(varied); i += 2) varied[i] *= 0x1p-20F;
  for (const InstructionSet& set : supported_instruction_sets()) {
    Packed coded(set, weights, DType::bfloat16);
    Packed plain(set, varied, DType::bfloat16);
    ASSERT_GE(plain.bits(), 16) << set.name;
    for (const int rows : {1, 13, 40}) {
      for (const float deviation : {1e-39F, 1.0F, 1e4F}) {
        const std::vector<float> in = noise(rows * kInputs, deviation);
        for (const int unit : {0, 40}) {
          EXPECT_TRUE(first_outputs(coded.multiply(in, unit), rows, kShared) ==
                      first_outputs(plain.multiply(in, unit), rows, kShared))
              << set.name << ", " << rows << " rows of " << deviation << ", unit " << unit;
        }
      }
    }
  }
}

TEST(Bfloat16Weights, KeepEveryBitOfTheirInputs) {
  std::vector<float> identity(kOutputs * kInputs);
  for (int i = 0; i < kInputs; ++i) identity[i * kInputs + i] = 1;
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (set.rounds_matmul_inputs) continue;
    for (const int rows : {1, 40}) {
      std::vector<float> in = noise(rows * kInputs, 1);
      for (int i = 0; i < std::ssize(in); ++i) in[i] = std::ldexp(in[i] / 3, i % 120 - 60);
      const auto out = Packed(set, identity, DType::bfloat16).multiply(in, 0);
      EXPECT_TRUE(
          std::ranges::equal(first_outputs(out, rows, kInputs), std::as_bytes(std::span(in))))
          << set.name << ", " << rows << " rows";
    }
  }
}

TEST(Bfloat16Weights, ThatAreInfiniteSpoilNoLaterOutput) {
  const std::vector<float> weights = noise(kOutputs * kInputs, 0.02F);
  std::vector<float> spoilt = weights;
  std::fill_n(spoilt.begin(), kInputs, INFINITY);
  for (const InstructionSet& set : supported_instruction_sets()) {
    const std::vector<float> in = noise(kInputs, 1);
    const auto expected = Packed(set, weights, DType::bfloat16).multiply(in, 40);
    const auto got = Packed(set, spoilt, DType::bfloat16).multiply(in, 40);
    EXPECT_TRUE(std::equal(got.begin() + sizeof(double), got.end(), &expected[sizeof(double)]))
        << set.name;
  }
}

class RoundedInputs : public testing::Test {
 protected:
  void SetUp() override {
    for (const InstructionSet& set : supported_instruction_sets()) {
      if (!set.rounds_matmul_inputs) continue;
      each_set.emplace_back(set, weights_with_outliers(0.02F), DType::bfloat16);
    }
    if (each_set.empty()) GTEST_SKIP() << "this chip has no AVX-512 BF16";
  }

  std::deque<Packed> each_set;
};

TEST_F(RoundedInputs, GoToTheNearestBfloat16) {
  for (const int rows : {1, 13}) {
    const std::vector<float> exact = noise(rows * kInputs, 1);
    std::vector<float> near = exact;
    for (int i = 0; i < std::ssize(near); ++i) {
      near[i] = std::bit_cast<float>(std::bit_cast<int32_t>(near[i]) + (i % 3 - 1) * 0x7fff);
    }
    for (Packed& packed : each_set) {
      EXPECT_TRUE(packed.multiply(near, 0) == packed.multiply(exact, 0)) << rows;
    }
  }
}

TEST_F(RoundedInputs, GiveTheSameBitsInAnyBatch) {
  for (const float deviation : {1e-39F, 1e-36F, 1.0F, 1e4F, 1e20F, std::nanf("")}) {
    std::vector<float> in = noise(13 * kInputs, 1);
    for (float& value : in) value *= deviation;
    for (Packed& packed : each_set) {
      for (const int unit : {0, 6, 64}) {
        const std::vector<std::byte> all = packed.multiply(in, unit);
        for (const int rows : {1, 2, 3, 8}) {
          const auto some = packed.multiply({in.begin(), in.begin() + rows * kInputs}, unit);
          EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin()))
              << rows << " rows of " << deviation << ", unit " << unit;
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::cpu
