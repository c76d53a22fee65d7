#pragma once

// What an emulated kernel can ask of the thread that runs it.

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <source_location>

namespace lockstep::emulator {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxBlockThreads = 1024;
inline constexpr uint32_t kFullWarp = 0xFFFFFFFF;

using Site = std::source_location;

// None of these changes during a thread's life, so the compiler may ask once.
[[gnu::const]] uint3 thread_index();
[[gnu::const]] uint3 block_index();
[[gnu::const]] dim3 block_shape();
[[gnu::const]] dim3 grid_shape();
[[gnu::const]] int lane_index();
[[gnu::const]] std::byte* shared_memory();

/// Returns how many of the block's threads passed true.
int sync_block(bool predicate, Site site);
void sync_warp(uint32_t mask, Site site);
void fence_device(Site site);
/// Returns the bits that lane `source` passed, or NaN if that lane takes no part.
uint64_t shuffle(uint32_t mask, uint64_t bits, int source, Site site);
uint32_t ballot(uint32_t mask, bool predicate, Site site);

void copy_async(void* shared, const void* global, bool read, Site site);
void commit_copies();
void wait_copies(int pending_groups, Site site);

uint64_t nanoseconds();

enum class HalfType { float16, bfloat16 };

void load_matrices(uint32_t* to, const void* row, bool transposed, Site site);
void mma(HalfType type, float* sum, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

enum class Access { read, write, atomic };

/// Faults unless the running thread may make this access.
void check_access(const void* address, size_t bytes, Access kind);

}  // namespace lockstep::emulator
