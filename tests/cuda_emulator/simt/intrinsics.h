#pragma once

// The built-in variables and functions that nvcc gives device code. One that is not here does not
// compile.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "tests/cuda_emulator/simt/thread.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.

#define __launch_bounds__(...)
#define threadIdx (::lockstep::emulator::thread_index())
#define blockIdx (::lockstep::emulator::block_index())
#define blockDim (::lockstep::emulator::block_shape())
#define gridDim (::lockstep::emulator::grid_shape())

namespace lockstep::emulator::intrinsics {

inline void __syncthreads(Site site = Site::current()) { sync_block(false, site); }
inline int __syncthreads_or(int predicate, Site site = Site::current()) {
  return sync_block(predicate != 0, site) > 0 ? 1 : 0;
}
inline int __syncthreads_count(int predicate, Site site = Site::current()) {
  return sync_block(predicate != 0, site);
}
inline void __syncwarp(unsigned mask = kFullWarp, Site site = Site::current()) {
  sync_warp(mask, site);
}

inline void __threadfence(Site site = Site::current()) { fence_device(site); }

inline unsigned __ballot_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return ballot(mask, predicate != 0, site);
}
inline int __any_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return ballot(mask, predicate != 0, site) != 0 ? 1 : 0;
}
inline int __all_sync(unsigned mask, int predicate, Site site = Site::current()) {
  return ballot(mask, predicate == 0, site) == 0 ? 1 : 0;
}

template <typename T>
  requires(sizeof(T) == 4 || sizeof(T) == 8)
T value_of_lane(unsigned mask, T value, int source, Site site) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(shuffle(mask, std::bit_cast<Bits>(value), source, site)));
}

// A warp is cut into segments of `width` lanes. A lane whose source is out of reach keeps its own.
template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = kWarpSize,
              Site site = Site::current()) {
  return value_of_lane(mask, value, (lane_index() & -width) | (source & (width - 1)), site);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = kWarpSize,
                  Site site = Site::current()) {
  const int lane = lane_index();
  return value_of_lane(mask, value, (lane ^ flip) > (lane | (width - 1)) ? lane : lane ^ flip,
                       site);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = kWarpSize,
                 Site site = Site::current()) {
  const int lane = lane_index();
  const int source = lane - static_cast<int>(delta);
  return value_of_lane(mask, value, source < (lane & -width) ? lane : source, site);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = kWarpSize,
                   Site site = Site::current()) {
  const int lane = lane_index();
  const int source = lane + static_cast<int>(delta);
  return value_of_lane(mask, value, source > (lane | (width - 1)) ? lane : source, site);
}

// Only one thread of a kernel runs at a time, so a plain update is atomic.
template <typename T, typename Update>
[[gnu::noinline, gnu::no_sanitize("kernel-address")]] T update_atomically(T* address,
                                                                          Update update) {
  check_access(address, sizeof(T), Access::atomic);
  const T old = *address;
  *address = update(old);
  return old;
}
template <typename T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return update_atomically(address, [=](T old) { return old + value; });
}
inline unsigned atomicInc(unsigned* address, unsigned last) {
  return update_atomically(address, [=](unsigned old) { return old >= last ? 0 : old + 1; });
}
template <typename T>
T atomicMin(T* address, std::type_identity_t<T> value) {
  return update_atomically(address, [=](T old) { return std::min(old, value); });
}
template <typename T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return update_atomically(address, [=](T old) { return old == expected ? value : old; });
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return result;
}

inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }

/// The hardware multiplies by a reciprocal, which is 0 for the largest divisors.
inline float __fdividef(float x, float y) { return std::abs(y) > 0x1p126F ? x * 0 : x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

template <std::integral T>
T min(T a, T b) {
  return std::min(a, b);
}
template <std::integral T>
T max(T a, T b) {
  return std::max(a, b);
}

}  // namespace lockstep::emulator::intrinsics

using namespace lockstep::emulator::intrinsics;

// glibc declares functions with these names, and does not define them.
#define __expf(x) std::exp(static_cast<float>(x))
#define __logf(x) std::log(static_cast<float>(x))

// NOLINTEND(bugprone-reserved-identifier)
