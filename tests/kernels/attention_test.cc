#include <algorithm>
#include <cmath>
#include <iterator>
#include <random>

#include "kernels/check/attention_check.h"
#include "kernels/check/workbench.h"
#include "kernels/decode_kernels.h"
#include "tests/kernels/devices.h"

namespace lockstep {
namespace {

using enum CacheOrder;

class Attention : public DeviceTest {
 protected:
  /// Runs `shape` on a batch that reaches both kernels, in the pool and in a caller's layout.
  void expect_option_works(AttentionCase shape) {
    if (shape.sequences.empty()) shape.sequences = {{1, 150}, {1, 3}, {35, 100}, {4, 4}};
    AttentionCase plain = shape;
    plain.layout = head_major;
    expect_passes(check_attention, {shape, plain});
  }
};
INSTANTIATE_TEST_SUITE_P(, Attention, all_devices(), device_name);

TEST_P(Attention, Prefill) {
  expect_passes(check_attention, {{.sequences = {{16, 16}}, .query_heads = 1, .group = 1},
                                  {.sequences = {{140, 140}, {2, 2}, {65, 65}}},
                                  {.sequences = {{33, 200}, {7, 600}}, .block_size = 64}});
}

TEST_P(Attention, Decode) {
  expect_passes(check_attention,
                {{.sequences = {{1, 20}}},
                 {.sequences = {{1, 1}, {1, 16}, {1, 17}, {1, 513}, {1, 64}}, .head_dim = 128},
                 {.sequences = {{1, 4500}}, .query_heads = 3, .group = 3, .block_size = 256}});
}

TEST_P(Attention, ShortChunkAfterALongPrefix) {
  expect_passes(check_attention,
                {{.sequences = {{20, 1100}}, .query_heads = 3, .group = 3},
                 {.sequences = {{1, 30}, {5, 9}, {37, 1030}}, .query_heads = 2, .group = 2}});
}

TEST_P(Attention, MixedBatch) {
  expect_option_works({.sequences = {{1, 40}, {0, 9}, {1, 90}, {20, 50}, {1, 33}, {3, 3}}});
  expect_passes(check_attention,
                {{.sequences = {{1, 40}, {19, 20}}, .query_heads = 2, .head_dim = 512}});
}

/// The outputs and then the cache of two decodes, one of which has its keys split.
Values rotate_and_attend(Backend& backend, const HeadLayout& heads, int pairs, bool at_once) {
  constexpr int kBlock = 320;
  const DType type = backend.traits().activation_type;
  const int size = heads.head_dim;
  const int width = (heads.query_heads + 2 * heads.kv_heads) * size;
  const size_t cached = size_t{4} * heads.kv_heads * kBlock * size;
  Workbench bench(backend);
  const Rows qkv = bench.rows(noise(1, 2 * width, type), type, 2, width);
  const Rows out = bench.rows({}, type, 2, heads.query_heads * size);
  void* pool = bench.put(noise(2, cached, type), type);
  const RotateAndCacheArgs rotation{
      .qkv = qkv,
      .heads = heads,
      .angles = bench.rows(noise(3, 4 * pairs, type), DType::float32, 2, 2 * pairs),
      .slots = bench.put(std::vector<int64_t>{300, kBlock + 21}),
      .cache = backend.cache_view({type, kBlock, heads.kv_heads, size}, pool, 2),
      .query_norm = bench.floats(noise(4, size, type)),
      .key_norm = bench.floats(noise(5, size, type))};
  const AttendArgs attention{
      .query = {qkv.data, type, 0, qkv.stride, size},
      .cache = rotation.cache,
      .heads = heads,
      .batch = {bench.put(std::vector<SequenceSpan>{{0, 1, 301, 0, 0}, {1, 1, 22, 0, 1}}),
                bench.put(std::vector<int32_t>{0, 1}), 2, 2, 2, 1, kBlock},
      .score = {.scale = 0.1F},
      .out = {out.data, type, 0, out.stride, size}};
  if (at_once) {
    dynamic_cast<DecodeKernels&>(backend).rotate_and_attend(rotation, attention);
  } else {
    backend.rotate_and_cache(rotation);
    backend.attend(attention);
  }
  Values all = bench.get(out);
  std::ranges::copy(bench.get(pool, type, cached), std::back_inserter(all));
  return all;
}

TEST_P(Attention, RotatingOnTheWayIsLikeRotatingFirst) {
  if (on_cpu()) GTEST_SKIP() << "the CPU has no kernel that does both";
  deterministic = true;
  const auto exact = make_backend(DType::bfloat16);
  const std::pair<HeadLayout, int> cases[] = {{{8, 2, 4, 0, 128}, 64},
                                              {{16, 1, 16, 0, 256}, 32},
                                              {{4, 2, 3, 1, 40}, 0},
                                              {{17, 1, 17, 0, 16}, 8}};
  for (const auto& [heads, pairs] : cases) {
    const Values apart = rotate_and_attend(*backends[0], heads, pairs, false);
    const Values at_once = rotate_and_attend(*backends[0], heads, pairs, true);
    // A compiler may fuse the two differently, which moves a last place.
    const auto close = [](double a, double b) { return std::abs(a - b) < 0.01; };
    EXPECT_TRUE(std::ranges::equal(apart, at_once, close)) << heads.head_dim;
    EXPECT_TRUE(rotate_and_attend(*exact, heads, pairs, true) ==
                rotate_and_attend(*exact, heads, pairs, false))
        << heads.head_dim;
  }
}

TEST_P(Attention, EmptySequencesAndShares) {
  expect_passes(check_attention,
                {{.sequences = {}},
                 {.sequences = {{0, 0}, {0, 5}}},
                 {.sequences = {{1, 0}, {1, 9}, {5, 0}, {0, 0}, {6, 6}}, .log_sum_exp = true},
                 {.sequences = {{1, 0}}, .log_sum_exp = true},
                 {.sequences = {{1, 9}, {6, 6}}, .query_heads = 0}});
}

TEST_P(Attention, MoreQueriesThanKeys) {
  expect_option_works({.sequences = {{80, 9}}, .log_sum_exp = true});
  expect_option_works({.sequences = {{30, 9}}, .slopes = Slopes::per_head, .window_right = -1});
}

TEST_P(Attention, HeadSizes) {
  for (const int head_dim : {1, 7, 32, 59, 80, 96, 128, 160, 192, 224, 255, 256}) {
    SCOPED_TRACE(head_dim);
    expect_option_works({.sequences = {{1, 70}, {18, 40}}, .head_dim = head_dim});
  }
}

TEST_P(Attention, WideHeads) {
  for (const int head_dim : {257, 320, 512, 576}) {
    SCOPED_TRACE(head_dim);
    expect_option_works({.sequences = {{1, 70}, {19, 40}}, .query_heads = 3, .head_dim = head_dim});
  }
  expect_option_works({.sequences = {{1, 400}, {0, 0}, {17, 70}},
                       .query_heads = 2,
                       .head_dim = 576,
                       .cache_type = DType::fp8_e4m3,
                       .softcap = 4,
                       .window_left = 300,
                       .sinks = 4,
                       .log_sum_exp = true});
}

TEST_P(Attention, MoreWideSequencesThanOneLaunchTakes) {
  std::vector<SequenceShape> sequences(1027);
  sequences[0] = sequences[1023] = sequences[1024] = {1, 9};
  sequences[1026] = {2, 5};
  backends.resize(1);
  expect_passes(check_attention, {{.sequences = sequences, .query_heads = 1, .head_dim = 264}});
}

TEST_P(Attention, GroupSizes) {
  for (const int group : {1, 3, 5, 8, 16, 35}) {
    SCOPED_TRACE(group);
    expect_option_works({{{1, 70}, {9, 30}}, 2 * group, group, 0, 32});
  }
}

TEST_P(Attention, UnevenGroups) {
  expect_option_works({.query_heads = 5, .group = 3, .first_head = 2, .head_dim = 32});
  expect_option_works({.query_heads = 2, .group = 4, .first_head = 5, .head_dim = 32});
  expect_option_works({.query_heads = 2, .group = 4, .first_head = 3, .head_dim = 32});
}

TEST_P(Attention, PageSizes) {
  for (const int block_size : {1, 3, 16, 48, 100, 512}) {
    SCOPED_TRACE(block_size);
    expect_passes(check_attention, {{.sequences = {{1, 130, 2}, {1, 20}, {20, 110, 117}},
                                     .head_dim = 32,
                                     .layout = slot_major,
                                     .block_size = block_size}});
  }
}

TEST_P(Attention, StridedAndPaddedTensors) {
  expect_option_works({.gap = 8, .log_sum_exp = true});
  expect_option_works({.padded = true, .gap = 3, .log_sum_exp = true});
}

TEST_P(Attention, LooseBounds) {
  expect_option_works({.slack = 100});
  expect_option_works({.sequences = {{1, 40}, {0, 0}, {1, 300}}, .slack = 30000});
}

TEST_P(Attention, CacheTypes) {
  std::vector types = {DType::fp8_e4m3, DType::fp8_e5m2};
  if (on_cpu()) types.insert(types.end(), {DType::float32, DType::float16, DType::bfloat16});
  for (const DType type : types) {
    SCOPED_TRACE(static_cast<int>(type));
    expect_option_works({.cache_type = type});
    expect_option_works({.sequences = {{1, 40}, {9, 20}}, .head_dim = 59, .cache_type = type});
  }
}

TEST_P(Attention, LargeScores) { expect_option_works({.sharpness = 40, .log_sum_exp = true}); }

TEST_P(Attention, ZeroAndNegativeScales) {
  expect_option_works({.head_dim = 32, .sharpness = 0});
  expect_option_works({.head_dim = 32, .sharpness = -40});
}

TEST_P(Attention, Softcap) { expect_option_works({.sharpness = 4, .softcap = 5}); }

TEST_P(Attention, Sinks) {
  expect_option_works({.first_head = 3, .head_dim = 32, .sinks = 6, .log_sum_exp = true});
  // Far above and far below every score, and with rows that have no key.
  expect_option_works(
      {.sequences = {{1, 0}, {1, 9}, {40, 30}}, .head_dim = 32, .sinks = 300, .log_sum_exp = true});
}

TEST_P(Attention, ASinkCountsOnceHoweverTheKeysAreSplit) {
  for (const int partition_len : {0, 32}) {
    expect_option_works({.sequences = {{1, 1100}, {3, 600}},
                         .head_dim = 32,
                         .sinks = 12,
                         .log_sum_exp = true,
                         .partition_len = partition_len});
  }
}

TEST_P(Attention, Alibi) {
  expect_option_works({.slopes = Slopes::per_head, .log_sum_exp = true});
  expect_option_works({.first_head = 1, .slopes = Slopes::per_sequence, .window_right = -1});
}

TEST_P(Attention, RelativeBias) { expect_option_works({.bias_radius = 20, .window_right = -1}); }

TEST_P(Attention, Windows) {
  constexpr int kHuge = std::numeric_limits<int>::max();
  for (const auto& [left, right] : {std::pair{-1, -1}, {0, 0}, {17, 0}, {70, 5}, {kHuge, kHuge}}) {
    SCOPED_TRACE(left);
    expect_option_works({.head_dim = 32, .window_left = left, .window_right = right});
  }
  expect_option_works({.sequences = {{1, 1500}, {9, 1100}}, .head_dim = 32, .window_left = 100});
}

TEST_P(Attention, Masks) {
  for (const DType type : {DType::uint8, DType::float32, DType::float16, DType::bfloat16}) {
    expect_option_works({.head_dim = 32,
                         .padded = type != DType::float16,
                         .window_right = type == DType::bfloat16 ? 0 : -1,
                         .mask_type = type,
                         .log_sum_exp = true});
  }
}

TEST_P(Attention, BlockSparsity) {
  for (const BlockSparsity& pattern :
       {BlockSparsity{3, 2, 16, 0}, {4, 1, 64, 1}, {2, 0, 10, -1}, {50, 0, 32, 2}}) {
    SCOPED_TRACE(pattern.vert_stride);
    expect_option_works({.sequences = {{1, 600}, {1, 30}, {20, 140}},
                         .first_head = 4,
                         .head_dim = 32,
                         .sparsity = pattern});
  }
}

TEST_P(Attention, Partitions) {
  expect_option_works({.log_sum_exp = true, .partition_len = 32});
  expect_option_works({.window_left = 30, .partition_len = 7});
}

TEST_P(Attention, PartitionOutputs) {
  AttentionCase shape{.sequences = {{1, 1100}, {1, 512}, {0, 0}, {1, 9}},
                      .head_dim = 32,
                      .partition_len = 512,
                      .partition_outputs = true};
  expect_option_works(shape);
  shape.window_left = 100;
  expect_option_works(shape);
  shape.sequences = {{1, 60}};
  expect_option_works(shape);
}

TEST_P(Attention, BlocksPast31Bits) {
  const ScopedVariable room("LOCKSTEP_EMULATOR_MEMORY", std::to_string(int64_t{8} << 30));
  backends.resize(1);
  for (const CacheOrder layout : {pool, slot_major}) {
    expect_passes(check_attention, {{.sequences = {{1, 40}, {20, 50}},
                                     .layout = layout,
                                     .cache_type = DType::fp8_e4m3,
                                     .elements_before = int64_t{1} << 31}});
  }
}

AttentionCase random_case(std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto sometimes = [&] { return below(4) == 0; };
  AttentionCase shape{.query_heads = 3 + below(5),
                      .group = 1 + below(6),
                      .first_head = below(5),
                      .head_dim = sometimes() ? 1 + below(256) : 16 << below(3),
                      .layout = static_cast<CacheOrder>(below(3)),
                      .padded = sometimes(),
                      .gap = sometimes() ? below(9) : 0,
                      .slack = sometimes() ? below(200) : 0,
                      .softcap = sometimes() ? 2.0F : 0,
                      .slopes = static_cast<Slopes>(below(3)),
                      .bias_radius = sometimes() ? 1 + below(30) : 0,
                      .window_left = sometimes() ? below(90) : -1,
                      .window_right = sometimes() ? below(9) - 1 : -below(2),
                      .log_sum_exp = below(2) == 0,
                      .partition_len = sometimes() ? 16 << below(3) : 0};
  shape.block_size = shape.layout == pool ? 16 * (1 + below(4)) : 1 + below(70);
  if (sometimes()) shape.cache_type = below(2) == 0 ? DType::fp8_e4m3 : DType::fp8_e5m2;
  if (sometimes()) shape.mask_type = DType::uint8;
  if (sometimes()) shape.sparsity = {2 + below(3), below(3), 1 + below(40), below(5) - 2};
  for (const int query_len : {below(2), 1, 10 + below(30), below(4)}) {
    const int first_slot = shape.layout == pool ? 0 : below(20);
    shape.sequences.push_back({query_len, query_len + below(150), first_slot});
  }
  return shape;
}

TEST_P(Attention, RandomCrossing) {
  std::mt19937 random(1);
  std::vector<AttentionCase> cases(25);
  for (AttentionCase& shape : cases) shape = random_case(random);
  expect_passes(check_attention, cases);
}

}  // namespace
}  // namespace lockstep
