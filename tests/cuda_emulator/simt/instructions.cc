// The instructions that g++ has no counterpart for, as the PTX manual defines them.

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>

#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/half.h"
#include "tests/cuda_emulator/simt/multiprocessor.h"

namespace lockstep::emulator {
namespace {

/// Of a `cp.async`, and of a row of `ldmatrix`.
constexpr size_t kChunkBytes = 16;

Multiprocessor& running() { return *Multiprocessor::running(); }

template <typename Operands>
Operands& of_lane(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

template <typename Visit>
void for_each_lane(uint32_t mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

[[noreturn, gnu::noinline]] void fault_at(Site site, cudaError_t status, const char* reason) {
  running().fault(
      status, [&] { return fmt::format("{} at {}:{}", reason, site.file_name(), site.line()); });
}

void check_chunk(const void* address, bool shared, Site site) {
  if (reinterpret_cast<uintptr_t>(address) % kChunkBytes != 0) {
    fault_at(site, cudaErrorMisalignedAddress, "an address is not a multiple of 16");
  }
  if (running().in_shared_memory(address) != shared) {
    fault_at(site, cudaErrorIllegalAddress, "an address is in the wrong kind of memory");
  }
}

bool dropped(Site site) {
  const SourceLine& planted = running().launch().dropped_wait;
  return site.line() == planted.line && std::string_view(site.file_name()).ends_with(planted.file);
}

void require_whole_warp(uint32_t mask) {
  if (mask == kFullWarp) return;
  fault_at(running().thread().site, cudaErrorIllegalInstruction, "the warp is not whole");
}

struct MatrixLoad {
  uint32_t* to;
  const uint16_t* row;
};

/// Lanes 8m to 8m + 7 name the rows of matrix m. Each group of four lanes receives one row of it,
/// or one column.
template <bool kTransposed>
void load_matrices_for_warp(void* const* operands, uint32_t mask) {
  require_whole_warp(mask);
  Multiprocessor& kernel = running();
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const uint16_t* row = of_lane<MatrixLoad>(operands, lane).row;
    kernel.check_lane_access(lane, row, kChunkBytes, Access::read);
    std::memcpy(matrices[lane / 8][lane % 8], row, kChunkBytes);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
    uint32_t* to = of_lane<MatrixLoad>(operands, lane).to;
    for (const auto& matrix : matrices) {
      const uint32_t low = kTransposed ? matrix[pair][group] : matrix[group][pair];
      const uint32_t high = kTransposed ? matrix[pair + 1][group] : matrix[group][pair + 1];
      *to++ = low | high << 16;
    }
  }
}

struct Fragments {
  float* sum;
  const uint32_t* a;
  uint32_t b[2];
};

/// mma.m16n8k16. Lane 4g + t holds, of a, rows g and g + 8 and columns 2t, 2t + 1, 2t + 8 and
/// 2t + 9; of b, those same rows of column g; of the sum, rows g and g + 8 and columns 2t, 2t + 1.
template <HalfType kType>
void mma_for_warp(void* const* operands, uint32_t mask) {
  require_whole_warp(mask);
  // Each word is a pair of elements along k. Both are stored with k first, to vectorise over rows.
  uint32_t a_pairs[8][16];
  uint32_t b_pairs[8][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& mine = of_lane<Fragments>(operands, lane);
    for (int i = 0; i < 4; ++i) a_pairs[lane % 4 + i / 2 * 4][lane / 4 + i % 2 * 8] = mine.a[i];
    for (int i = 0; i < 2; ++i) b_pairs[lane % 4 + i * 4][lane / 4] = mine.b[i];
  }
  float a[16][16];
  float b[16][8];
  for (int k = 0; k < 16; ++k) {
    const int shift = k % 2 * 16;
    for (int m = 0; m < 16; ++m) a[k][m] = widen<kType>(a_pairs[k / 2][m] >> shift);
    for (int n = 0; n < 8; ++n) b[k][n] = widen<kType>(b_pairs[k / 2][n] >> shift);
  }
  using Column = float __attribute__((vector_size(16 * sizeof(float))));
  Column product[8];
  for (int n = 0; n < 8; ++n) {
    Column total = {};
    for (int k = 0; k < 16; ++k) {
      Column column;
      std::memcpy(&column, a[k], sizeof column);
      total += column * b[k][n];
    }
    product[n] = total;
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* sum = of_lane<Fragments>(operands, lane).sum;
    for (int i = 0; i < 4; ++i) sum[i] += product[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
  }
}

}  // namespace

uint3 thread_index() { return running().thread().index; }
uint3 block_index() { return running().block_index(); }
dim3 block_shape() { return running().launch().block; }
dim3 grid_shape() { return running().launch().grid; }
int lane_index() { return running().thread().id % kWarpSize; }
std::byte* shared_memory() { return running().shared_memory(); }

uint64_t nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

int sync_block(bool predicate, Site site) {
  return dropped(site) ? 0 : running().sync_block(predicate, site);
}

void sync_warp(uint32_t mask, Site site) {
  if (dropped(site)) return;
  running().converge(mask, site, nullptr, [](void* const*, uint32_t) { running().fence_warp(); });
}

void fence_device(Site site) {
  if (!dropped(site)) running().fence_device();
}

uint64_t shuffle(uint32_t mask, uint64_t bits, int source, Site site) {
  struct Exchange {
    uint64_t sent;
    int source;
    uint64_t received;
  } mine = {bits, source, ~uint64_t{0}};
  running().converge(mask, site, &mine, [](void* const* operands, uint32_t lanes) {
    for_each_lane(lanes, [&](int lane) {
      auto& exchange = of_lane<Exchange>(operands, lane);
      if ((lanes >> exchange.source & 1) == 0) return;
      exchange.received = of_lane<Exchange>(operands, exchange.source).sent;
    });
  });
  return mine.received;
}

uint32_t ballot(uint32_t mask, bool predicate, Site site) {
  uint32_t votes = predicate ? 1 : 0;
  running().converge(mask, site, &votes, [](void* const* operands, uint32_t lanes) {
    uint32_t all = 0;
    for_each_lane(lanes, [&](int lane) { all |= of_lane<uint32_t>(operands, lane) << lane; });
    for_each_lane(lanes, [&](int lane) { of_lane<uint32_t>(operands, lane) = all; });
  });
  return votes;
}

// A copy may land at any time between its start and its wait. So the destination is NaN from the
// start, the data arrives only at the wait, and both count as writes.
void copy_async(void* shared, const void* global, bool read, Site site) {
  Multiprocessor& kernel = running();
  check_chunk(shared, true, site);
  if (read) {
    check_chunk(global, false, site);
    kernel.check_access(global, kChunkBytes, Access::read);
  }
  kernel.check_access(shared, kChunkBytes, Access::write);
  std::memset(shared, kPoison, kChunkBytes);
  auto& thread = kernel.thread();
  if (std::ranges::count(thread.copies, shared, &PendingCopy::shared) > 0) {
    fault_at(site, cudaErrorLaunchFailure, "two copies to one place are in flight");
  }
  thread.copies.push_back({shared, read ? global : nullptr, thread.committed_groups});
}

void commit_copies() { ++running().thread().committed_groups; }

void wait_copies(int pending_groups, Site site) {
  if (dropped(site)) return;
  Multiprocessor& kernel = running();
  auto& thread = kernel.thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - pending_groups;
       ++copy) {
    static constexpr std::byte kZeros[kChunkBytes] = {};
    kernel.check_access(copy->shared, kChunkBytes, Access::write);
    std::memcpy(copy->shared, copy->global != nullptr ? copy->global : kZeros, kChunkBytes);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void load_matrices(uint32_t* to, const void* row, bool transposed, Site site) {
  check_chunk(row, true, site);
  MatrixLoad mine = {to, static_cast<const uint16_t*>(row)};
  running().converge(kFullWarp, site, &mine,
                     transposed ? load_matrices_for_warp<true> : load_matrices_for_warp<false>);
}

void mma(HalfType type, float* sum, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  Fragments mine = {sum, a, {b0, b1}};
  running().converge(kFullWarp, site, &mine,
                     type == HalfType::float16 ? mma_for_warp<HalfType::float16>
                                               : mma_for_warp<HalfType::bfloat16>);
}

}  // namespace lockstep::emulator
