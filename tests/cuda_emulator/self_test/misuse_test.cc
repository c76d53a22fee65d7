// Faults planted around the real back end. test_planted_faults.py plants them inside its kernels.

#include <gtest/gtest.h>
#include <lockstep/error.h>

#include <cstring>
#include <numeric>

#include "kernels/cuda/module.h"

namespace lockstep {
namespace {

/// A fault stops its device for good, so each back end gets a new one.
std::unique_ptr<Backend> fresh_backend() {
  static int device = 0;
  return load_cuda_kernels(LOCKSTEP_EMULATED_MODULE).make_backend({.device = device++});
}

void finish(Backend& backend) {
  const auto done = backend.make_event();
  done->record();
  done->wait([] {});
}

/// Attends to 40 keys, which take three blocks, and gives what the emulator reported.
std::string attend_with_table_of(int blocks, int queries) {
  constexpr int kHeadDim = 64;
  const auto backend = fresh_backend();
  std::vector<Buffer> buffers;
  const auto put = [&]<typename T>(const std::vector<T>& items) {
    const size_t bytes = items.size() * sizeof(T);
    std::byte* staged = buffers.emplace_back(backend->allocate(bytes, Memory::staging)).get();
    std::byte* device = buffers.emplace_back(backend->allocate(bytes, Memory::device)).get();
    std::memcpy(staged, items.data(), bytes);
    backend->upload(staged, device, bytes);
    return reinterpret_cast<T*>(device);
  };
  const auto rows = [&] {
    return HeadTensor{.data = put(std::vector<uint16_t>(queries * kHeadDim)),
                      .dtype = DType::bfloat16,
                      .row_stride = kHeadDim};
  };
  const CacheShape shape = {DType::bfloat16, 16, 1, kHeadDim};
  std::vector<int32_t> table(blocks);
  std::iota(table.begin(), table.end(), 0);

  testing::internal::CaptureStderr();
  try {
    backend->attend(
        {.query = rows(),
         .cache =
             backend->cache_view(shape, put(std::vector<char>(3 * Backend::block_bytes(shape))), 3),
         .heads = {.query_heads = 1, .kv_heads = 1, .head_dim = kHeadDim},
         .batch = {.sequences =
                       put(std::vector<SequenceSpan>{{.query_len = queries, .key_len = 40}}),
                   .block_tables = put(table),
                   .count = 1,
                   .decode_count = queries == 1 ? 1 : 0,
                   .total_queries = queries,
                   .max_query_len = queries,
                   .max_key_len = 40},
         .out = rows()});
    finish(*backend);
  } catch (const Error& error) {
    return testing::internal::GetCapturedStderr() + error.what();
  }
  return testing::internal::GetCapturedStderr();
}

TEST(PlantedFaults, AReadPastTheBlockTableIsCaught) {
  for (const int queries : {1, 40}) {
    EXPECT_EQ(attend_with_table_of(3, queries), "");
    const std::string report = attend_with_table_of(2, queries);
    for (const char* words : {"illegal read", "past the end of an allocation of 8 bytes",
                              "kernels/cuda/attention/", "cudaErrorIllegalAddress"}) {
      EXPECT_NE(report.find(words), std::string::npos) << report;
    }
  }
}

TEST(PlantedFaults, AMissingStreamWaitLeavesTheHostWithStaleData) {
  const auto backend = fresh_backend();
  const Buffer host = backend->allocate(2, Memory::staging);
  const Buffer device = backend->allocate(2, Memory::device);
  host[0] = std::byte{7};
  host[1] = std::byte{0};
  backend->upload(&host[0], &device[0], 1);
  backend->copy_rows({.from = &device[0], .to = &device[1], .count = 1, .bytes = 1});
  backend->download(&device[1], &host[1], 1);
  EXPECT_EQ(host[1], std::byte{0});
  finish(*backend);
  EXPECT_EQ(host[1], std::byte{7});
}

}  // namespace
}  // namespace lockstep
