// On the CPU and on a deterministic GPU, a value depends on its inputs, the number formats and the
// instruction set alone.

#include <algorithm>

#include "kernels/check/attention_check.h"
#include "kernels/check/layer_checks.h"
#include "kernels/check/sample_check.h"
#include "kernels/check/self_check.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

class SameBits : public DeviceTest {
 protected:
  SameBits() { deterministic = true; }
};
INSTANTIATE_TEST_SUITE_P(, SameBits, all_devices(), device_name);

Values checked(CheckResult result) {
  EXPECT_EQ(result.failure, "") << result.name;
  return std::move(result.values);
}

/// Columns [first, first + count) of each row.
Values columns(const Values& matrix, int width, int first, int count) {
  Values part;
  for (auto row = matrix.begin(); row != matrix.end(); row += width) {
    part.insert(part.end(), row + first, row + first + count);
  }
  return part;
}

Values rows(const Values& matrix, int width, int first, int count) {
  return {matrix.begin() + first * width, matrix.begin() + (first + count) * width};
}

TEST_P(SameBits, TheKernelsForItAreRight) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no others";
  for (const CheckResult& result : check_kernels(*backends.back())) {
    EXPECT_EQ(result.failure, "") << result.name;
  }
  expect_passes(
      check_attention,
      {{.sequences = {{1, 0}, {0, 9}, {1, 700}, {1, 3}, {5, 0}, {6, 6}}, .log_sum_exp = true},
       {.sequences = {{1, 600}}, .query_heads = 70, .group = 70, .head_dim = 8}});
}

TEST_P(SameBits, AcrossThreads) {
  if (!on_cpu()) GTEST_SKIP() << "only the CPU has threads";
  const auto run_all = [](Backend& backend) {
    return std::vector{
        checked(check_matmul(backend, {.rows = 40, .inputs = 300, .outputs = 200})),
        checked(check_matmul(backend, {.rows = 1, .inputs = 900, .outputs = 300, .unit = 128})),
        checked(check_add_norm(backend, {.rows = 50, .width = 700})),
        checked(check_activate(backend, {.rows = 30, .width = 1001})),
        checked(check_attention(backend, {.sequences = {{1, 3000}}, .head_dim = 32})),
        checked(check_attention(backend, {.sequences = {{1, 9}, {70, 200}}, .head_dim = 32})),
        checked(check_sample(backend, random_sample_case(6, 20000, 1)))};
  };
  const auto alone = run_all(*make_backend(DType::bfloat16, 1));
  for (const int threads : {2, 3, 7}) {
    EXPECT_TRUE(run_all(*make_backend(DType::bfloat16, threads)) == alone) << threads;
  }
}

TEST_P(SameBits, MatmulAcrossBatchesAndOutputShards) {
  for (const auto& backend : backends) {
    for (const int unit : {0, 128}) {
      const MatmulCase whole{.rows = 45, .inputs = 700, .outputs = 90, .unit = unit};
      const Values all = checked(check_matmul(*backend, whole));
      for (const auto& [first, count] : {std::pair{0, 1}, {44, 1}, {3, 2}, {7, 5}, {11, 17}}) {
        MatmulCase part = whole;
        part.first_row = part.first_output = first;
        part.rows = count;
        part.outputs = 2 * count + 9;
        EXPECT_TRUE(checked(check_matmul(*backend, part)) ==
                    columns(rows(all, 90, first, count), 90, first, part.outputs))
            << count << " rows, unit " << unit;
      }
    }
  }
}

// The row count picks the kernel, and one of them needs inputs and units in eights.
TEST_P(SameBits, MatmulAcrossKernels) {
  for (const auto& backend : backends) {
    for (const int unit : {0, 40, 44}) {
      MatmulCase shape{.rows = 25, .inputs = 328, .outputs = 70, .unit = unit};
      const Values all = checked(check_matmul(*backend, shape));
      for (shape.rows = 1; shape.rows <= 17; ++shape.rows) {
        EXPECT_TRUE(checked(check_matmul(*backend, shape)) == rows(all, 70, 0, shape.rows))
            << shape.rows << " rows, unit " << unit;
      }
    }
  }
}

// The whole has more activations than a core's cache holds, and the parts have fewer.
TEST_P(SameBits, MatmulAcrossBlocksAndPasses) {
  for (const int unit : {0, 80}) {
    const MatmulCase whole{.rows = 140, .inputs = 6001, .outputs = 35, .unit = unit};
    const Values all = checked(check_matmul(*backends.back(), whole));
    for (const int count : {1, 16, 17, 33}) {
      MatmulCase part = whole;
      part.rows = count;
      part.first_row = whole.rows - count;
      EXPECT_TRUE(checked(check_matmul(*backends.back(), part)) ==
                  rows(all, 35, part.first_row, count))
          << count << " rows, unit " << unit;
    }
  }
}

TEST_P(SameBits, MatmulAcrossInputShards) {
  for (const auto& backend : backends) {
    for (const int unit : {128, 80, 59}) {
      const MatmulCase whole{.rows = 7, .inputs = 8 * unit + 21, .outputs = 40, .unit = unit};
      const Values all = checked(check_matmul(*backend, whole));
      for (const int ranks : {2, 3, 5, 11}) {
        Values sum(all.size());
        const auto start = [&](int rank) {
          return std::min(9 * rank / ranks * unit, whole.inputs);
        };
        for (int rank = ranks - 1; rank >= 0; --rank) {
          MatmulCase share = whole;
          share.first_input = start(rank);
          share.inputs = start(rank + 1) - start(rank);
          std::ranges::transform(sum, checked(check_matmul(*backend, share)), sum.begin(),
                                 std::plus());
        }
        EXPECT_TRUE(sum == all) << ranks << " ranks, unit " << unit;
      }
    }
  }
}

TEST_P(SameBits, ActivationAcrossRowWidths) {
  using enum Activation;
  for (const Activation kind : {silu, gelu, gelu_tanh}) {
    EXPECT_TRUE(checked(check_activate(*backends[0], {kind, 1, 7 * 64})) ==
                checked(check_activate(*backends[0], {kind, 64, 7})));
  }
}

/// Long enough to be split into partitions, and with and without the options that add to a score.
std::vector<AttentionCase> long_prompts() {
  const AttentionCase plain{
      .sequences = {{24, 2060}}, .query_heads = 6, .group = 3, .head_dim = 20};
  AttentionCase windowed = plain;
  windowed.softcap = 4;
  windowed.slopes = Slopes::per_head;
  windowed.window_left = 333;
  return {plain, windowed};
}

TEST_P(SameBits, AttentionAcrossChunksAndBatches) {
  for (const auto& backend : backends) {
    for (AttentionCase shape : long_prompts()) {
      const Values all = checked(check_attention(*backend, shape));
      const int width = shape.query_heads * shape.head_dim;
      for (const auto& [first, count] : {std::pair{0, 1}, {12, 1}, {23, 1}, {3, 2}, {5, 14}}) {
        shape.sequences = {{count, 2036 + first + count}};
        if (first % 2 == 1) shape.sequences.insert(shape.sequences.end(), {{1, 50}, {9, 30}});
        EXPECT_TRUE(rows(checked(check_attention(*backend, shape)), width, 0, count) ==
                    rows(all, width, first, count))
            << count << " queries from " << first;
      }
    }
  }
}

// On a GPU each size has its own kernel, which shares out a decode's keys and not a prefill's.
TEST_P(SameBits, AttentionAcrossChunksForEveryHeadSize) {
  for (const int head_dim : {128, 200, 576}) {
    AttentionCase shape{
        .sequences = {{20, 530}}, .query_heads = 2, .head_dim = head_dim, .sinks = 3};
    const Values all = checked(check_attention(*backends[0], shape));
    for (const int first : {1, 19}) {
      shape.sequences = {{1, 511 + first}};
      EXPECT_TRUE(checked(check_attention(*backends[0], shape)) ==
                  rows(all, 2 * head_dim, first, 1))
          << "query " << first << " of size " << head_dim;
    }
  }
}

TEST_P(SameBits, AttentionAcrossBlockSizesAndBounds) {
  for (AttentionCase shape : long_prompts()) {
    shape.sequences = {{1, 1200}, {5, 700}};
    const Values expected = checked(check_attention(*backends.back(), shape));
    for (const int block_size : {32, 48, 256}) {
      shape.block_size = shape.slack = block_size;
      EXPECT_TRUE(checked(check_attention(*backends.back(), shape)) == expected) << block_size;
    }
  }
}

TEST_P(SameBits, AttentionAcrossFirstSlots) {
  AttentionCase shape{.sequences = {{20, 700}},
                      .head_dim = 20,
                      .layout = CacheOrder::slot_major,
                      .block_size = 1000,
                      .window_right = -1};
  const Values expected = checked(check_attention(*backends[0], shape));
  for (const int first_slot : {1, 77}) {
    shape.sequences[0].first_slot = first_slot;
    EXPECT_TRUE(checked(check_attention(*backends[0], shape)) == expected) << first_slot;
  }
}

TEST_P(SameBits, AttentionAcrossHeadShards) {
  for (AttentionCase shape : long_prompts()) {
    shape.sequences = {{1, 1200}, {9, 300}};
    const int dim = shape.head_dim;
    const Values all = checked(check_attention(*backends.back(), shape));
    for (const auto& [first, count] : {std::pair{0, 1}, {2, 2}, {3, 3}, {1, 5}}) {
      shape.first_head = first;
      shape.query_heads = count;
      EXPECT_TRUE(checked(check_attention(*backends.back(), shape)) ==
                  columns(all, 6 * dim, first * dim, count * dim))
          << count << " heads from " << first;
    }
  }
}

TEST_P(SameBits, SamplingAcrossBatches) {
  const SampleCase batch = random_sample_case(12, 3001, 7);
  Values one_by_one;
  for (const SampleCaseRow& row : batch.rows) {
    const Values values = checked(check_sample(*backends[0], {{row}, batch.previous_tokens, 5}));
    one_by_one.insert(one_by_one.end(), values.begin(), values.end());
  }
  EXPECT_EQ(checked(check_sample(*backends[0], batch)), one_by_one);
}

}  // namespace
}  // namespace lockstep
