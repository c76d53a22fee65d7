// Counts the allocations of every thread while ranks decode.

#include <gtest/gtest.h>
#include <sys/types.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <ranges>
#include <vector>

#include "runtime/executor/local_ranks.h"
#include "runtime/executor/tensor_parallel_executor.h"
#include "tests/runtime/tiny_model.h"

namespace {
std::atomic<int64_t> allocations = 0;

void* counted(void* memory) {
  ++allocations;
  return memory;
}

void* allocate(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, sizeof(void*)), bytes) != 0) {
    throw std::bad_alloc();
  }
  return counted(memory);
}
}  // namespace

// The other forms of `new` and `delete` call these.
void* operator new(size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void* operator new(size_t bytes, std::align_val_t to) {
  return allocate(bytes, static_cast<size_t>(to));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t /*to*/) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*to*/) noexcept {
  std::free(memory);
}

// The back end's own memory comes from these, which the linker diverts.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void* __real_aligned_alloc(size_t alignment, size_t bytes);
void* __wrap_aligned_alloc(size_t alignment, size_t bytes) {
  return counted(__real_aligned_alloc(alignment, bytes));
}
void* __real_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset);
void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  return counted(__real_mmap(at, bytes, access, flags, file, offset));
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace lockstep {
namespace {

constexpr int kBlockSize = 16;
constexpr int kBlocksEach = 20;  // Enough for attention to split a sequence.
constexpr int kFirstSteps = 2;

/// Decodes sequences from their first token to their last block, and counts what all but the first
/// steps allocate, with the plan's journey to the other ranks.
int64_t allocations_while_decoding(EngineOptions options, int sequences) {
  options.threads = 2;
  options.block_size = kBlockSize;
  options.num_blocks = 2 * sequences * kBlocksEach;  // With room for recurrent states.
  std::vector<TokenId> tokens(sequences, 1);

  const int64_t at_start = allocations;
  TensorParallelExecutor executor(options, CacheGroups::by_window);
  EXPECT_GT(allocations, at_start) << "the counter does not work";

  StepPlan plan(executor.worker().settings().cache);
  plan.block_tables.reserve(executor.worker().settings().max_table_entries());
  std::vector tables(sequences, std::vector(plan.cache.groups.size(), BlockTable(kBlocksEach)));
  BlockId next = 0;
  for (BlockId& block : tables | std::views::join | std::views::join) block = next++;
  std::vector states(sequences, BlockTable(plan.cache.state_blocks));
  for (BlockId& block : states | std::views::join) block = next++;

  int64_t before = 0;
  for (int position = 0; position < kBlocksEach * kBlockSize; ++position) {
    if (position == kFirstSteps) before = allocations;
    plan.clear();
    for (int i = 0; i < sequences; ++i) {
      const int row = plan.add_chunk({.tokens = std::span(tokens).subspan(i, 1),
                                      .position = position,
                                      .tables = tables[i],
                                      .state = states[i]});
      const SampleRow drawn{.noise = 4, .temperature = 1, .top_p = 0.9F, .top_count = 5};
      plan.add_sample(row, i % 2 == 0 ? drawn : SampleRow());
    }
    executor.submit(plan);
    const StepResult result = executor.wait();
    for (int i = 0; i < sequences; ++i) tokens[i] = result.chosen[i].token;
  }
  return allocations - before;
}

TEST(SteadyDecode, AllocatesNothing) {
  const TinyModel model;
  EXPECT_EQ(allocations_while_decoding(model.options(1), 1), 0);
  EXPECT_EQ(allocations_while_decoding(model.options(2), 10), 0);
}

TEST(SteadyDecode, AllocatesNothingWithQuantizedWeightsAndWindows) {
  const TinyModel model(TinyModel::Kind::mixed_windows);
  EngineOptions options = model.options(2);
  options.quantization = "int8";
  EXPECT_EQ(allocations_while_decoding(options, 3), 0);
}

TEST(SteadyDecode, AllocatesNothingWithARecurrentState) {
  const TinyModel model(TinyModel::Kind::recurrent);
  EngineOptions options = model.options(2);
  options.load_format = "dummy";
  EXPECT_EQ(allocations_while_decoding(options, 3), 0);
}

TEST(SteadyDecode, AllocatesNothingWithExperts) {
  const TinyModel model(TinyModel::Kind::experts);
  EngineOptions options = model.options(2);
  options.load_format = "dummy";
  EXPECT_EQ(allocations_while_decoding(options, 3), 0);
}

TEST(SteadyDecode, AllocatesNothingWithASparseIndexer) {
  const TinyModel model(TinyModel::Kind::sparse);
  EngineOptions options = model.options(2);
  options.load_format = "dummy";
  EXPECT_EQ(allocations_while_decoding(options, 3), 0);
}

}  // namespace
}  // namespace lockstep
