#pragma once

// What a block can find out about a row of logits, without sorting it. All of the block's threads
// make each call, and get the same result.

#include "kernels/cuda/numbers.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {

inline constexpr int kSampleThreads = 1024;
inline constexpr int kSampleWarps = kSampleThreads / kWarpSize;

/// Counts and probabilities are whole numbers, so that their sums do not depend on the order.
using Weight = uint64_t;

/// The outcome of `Logits::select`.
struct Cut {
  uint32_t key = 0;
  Weight above = 0;  ///< Of the tokens with a larger key.
  Weight equal = 0;
};

/// 64-bit atomic additions to shared memory are loops, so a bin is two words and a carry.
struct Bin {
  uint32_t low = 0;
  uint32_t high = 0;

  __device__ Weight total() const { return Weight{high} << 32 | low; }
  __device__ void add(Weight weight) {
    const auto low_part = static_cast<uint32_t>(weight);
    const bool carry = atomicAdd(&low, low_part) + low_part < low_part;
    const uint32_t high_part = static_cast<uint32_t>(weight >> 32) + (carry ? 1 : 0);
    if (high_part != 0) atomicAdd(&high, high_part);
  }
};

struct SampleShared {
  static constexpr int kDigitBits = 11;

  Bin bins[1 << kDigitBits];
  Weight per_warp[kSampleWarps];
  Cut cut;
  uint32_t listed;
};

__device__ __forceinline__ SampleShared& sample_shared() {
  return *reinterpret_cast<SampleShared*>(shared_memory());
}

template <typename T, typename Combine>
__device__ __forceinline__ T across_block(T value, Combine combine) {
  return block_reduce<kSampleThreads>(value, combine, sample_shared().per_warp);
}

/// An unsigned number that orders as the logit does. Both zeros have the same.
__device__ __forceinline__ uint32_t order_key(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float logit_of(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

/// A token's part in a selection.
struct Entry {
  uint32_t key = 0;  ///< 0 is quicker, for a token that is known to fall below the cut.
  Weight weight = 0;
};

struct Best {
  int token = 0;
  float logit = -kInfinity;  ///< Plus infinity if any logit is NaN.

  /// Tokens come in order, so the lowest among equals stays.
  __device__ __forceinline__ void see(int next, float value) {
    if (!(value <= logit)) *this = {next, value < kInfinity ? value : kInfinity};
  }

  __device__ __forceinline__ Best of_block() const {
    const uint64_t packed =
        across_block(uint64_t{order_key(logit)} << 32 | ~static_cast<uint32_t>(token), Largest{});
    return {static_cast<int>(~static_cast<uint32_t>(packed)), logit_of(packed >> 32)};
  }

  /// A logit that the block's `count` best all reach: each thread has one that does.
  __device__ __forceinline__ float floor_of_block(int count) const {
    return count > kSampleThreads ? -kInfinity : -across_block(-logit, Largest{});
  }
};

struct Logits {
  float* data = nullptr;
  int count = 0;

  /// Visits this thread's tokens of those that `kThreads` share from `first` to `end`, with several
  /// loads in flight.
  template <int kThreads, typename Visitor>
  __device__ __forceinline__ void for_range(int first, int end, Visitor visit) const {
    constexpr int kBatch = 8;
#pragma unroll 1
    for (int start = first + thread_index() % kThreads; start < end; start += kBatch * kThreads) {
      float logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        logits[i] = start + i * kThreads < end ? data[start + i * kThreads] : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (start + i * kThreads < end) visit(start + i * kThreads, logits[i]);
      }
    }
  }

  template <typename Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
    for_range<kSampleThreads>(0, count, visit);
  }

  template <typename T, typename Term>
  __device__ __forceinline__ T sum(Term term) const {
    T total = 0;
    for_each([&](int /*token*/, float logit) { total += term(logit); });
    return across_block(total, Sum{});
  }

  /// Of this thread's tokens alone.
  __device__ __forceinline__ Best own_best() const {
    Best own;
    for_each([&](int token, float logit) { own.see(token, logit); });
    return own;
  }

  /// The largest key at which the weight, summed from the largest key down, reaches what `goal`
  /// makes of the total weight: from 1 to the total. It is found a digit at a time.
  template <typename MakeEntry, typename Goal>
  __device__ __forceinline__ Cut select(MakeEntry make_entry, Goal goal) const {
    SampleShared& shared = sample_shared();
    Cut cut;
    Weight target = 0;
#pragma unroll 1
    for (int unknown = 32; unknown > 0; unknown -= SampleShared::kDigitBits) {
      const int shift = max(unknown - SampleShared::kDigitBits, 0);
      const uint32_t known = unknown == 32 ? 0 : ~0U << unknown;
      Bin* own = own_bins();
      own[0] = own[1] = {};
      __syncthreads();
      // Additions to one bin take turns, so those that cannot matter are made together.
      Weight lowest = 0;
      for_each([&](int token, float logit) {
        const Entry entry = make_entry(token, logit);
        if (entry.weight == 0 || (entry.key & known) != cut.key) return;
        if (entry.key == 0) {
          lowest += entry.weight;
        } else {
          shared.bins[(entry.key & ~known) >> shift].add(entry.weight);
        }
      });
      lowest = warp_reduce(lowest, Sum{});
      if (lane_index() == 0 && lowest > 0) shared.bins[0].add(lowest);
      __syncthreads();
      const RunningSum before = sum_before(own[0].total() + own[1].total());
      if (unknown == 32) target = goal(before.total);
      cut.above += before.own;
      cut = next_digit(cut, target, shift);
    }
    return cut;
  }

 private:
  struct RunningSum {
    Weight own = 0;  ///< Over the threads before this one.
    Weight total = 0;
  };

  /// Each thread has two neighbouring bins, and thread 0 the highest.
  __device__ static Bin* own_bins() {
    static_assert(2 * kSampleThreads == 1 << SampleShared::kDigitBits);
    return sample_shared().bins + 2 * (kSampleThreads - 1 - thread_index());
  }

  __device__ __forceinline__ static RunningSum sum_before(Weight value) {
    Weight* per_warp = sample_shared().per_warp;
    const Weight through = warp_running_sum(value);
    if (lane_index() == kWarpSize - 1) per_warp[warp_index()] = through;
    __syncthreads();
    const Weight of_warp = per_warp[lane_index()];
    const Weight earlier_warps = warp_reduce(lane_index() < warp_index() ? of_warp : 0, Sum{});
    return {earlier_warps + through - value, warp_reduce(of_warp, Sum{})};
  }

  /// `cut.above` is the weight above this thread's bins.
  __device__ __forceinline__ static Cut next_digit(Cut cut, Weight target, int shift) {
    SampleShared& shared = sample_shared();
#pragma unroll
    for (int i = 1; i >= 0; --i) {
      const Bin* bin = own_bins() + i;
      if (cut.above < target && cut.above + bin->total() >= target) {
        const auto digit = static_cast<uint32_t>(bin - shared.bins);
        shared.cut = {cut.key | digit << shift, cut.above, bin->total()};
      }
      cut.above += bin->total();
    }
    __syncthreads();
    return shared.cut;
  }
};

}  // namespace lockstep::cuda
