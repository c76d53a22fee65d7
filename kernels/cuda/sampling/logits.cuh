#pragma once

// What a block can find out about a row of logits, without sorting it. All of the block's threads
// make each call, and get the same result.

#include "kernels/cuda/sampling/runs.cuh"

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

  __device__ static Bin of(Weight weight) {
    return {static_cast<uint32_t>(weight), static_cast<uint32_t>(weight >> 32)};
  }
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
  uint32_t key = 0;
  Weight weight = 0;
};

struct RunningSum {
  Weight own = 0;  ///< Over the threads before this one.
  Weight total = 0;
};

/// A barrier must follow, before the block next adds anything up.
__device__ __forceinline__ RunningSum sum_before(Weight value) {
  Weight* per_warp = sample_shared().per_warp;
  const Weight through = warp_running_sum(value);
  if (lane_index() == kWarpSize - 1) per_warp[warp_index()] = through;
  __syncthreads();
  const Weight of_warp = per_warp[lane_index()];
  const Weight earlier_warps = warp_reduce(lane_index() < warp_index() ? of_warp : 0, Sum{});
  return {earlier_warps + through - value, warp_reduce(of_warp, Sum{})};
}

/// Each thread has two neighbouring bins, and thread 0 the highest.
__device__ __forceinline__ Bin* own_bins() {
  static_assert(2 * kSampleThreads == 1 << SampleShared::kDigitBits);
  return sample_shared().bins + 2 * (kSampleThreads - 1 - thread_index());
}

/// `cut.above` is the weight above this thread's bins.
__device__ __forceinline__ Cut next_digit(Cut cut, Weight target, int shift) {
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

/// The largest key at which the weight, summed from the largest key down, reaches what `goal`
/// makes of the total weight: from 1 to the total. It is found a digit at a time.
/// `for_entries` passes each of this thread's entries to its argument.
template <typename ForEntries, typename Goal>
__device__ __forceinline__ Cut select_key(ForEntries for_entries, Goal goal) {
  SampleShared& shared = sample_shared();
  Cut cut;
  Weight target = 0;
#pragma unroll 1
  for (int unknown = 32; unknown > 0; unknown -= SampleShared::kDigitBits) {
    const int shift = max(unknown - SampleShared::kDigitBits, 0);
    const uint32_t known = unknown == 32 ? 0 : ~0U << unknown;
    Bin* bins = own_bins();
    bins[0] = bins[1] = {};
    __syncthreads();
    for_entries([&](const Entry& entry) {
      if (entry.weight == 0 || (entry.key & known) != cut.key) return;
      shared.bins[(entry.key & ~known) >> shift].add(entry.weight);
    });
    __syncthreads();
    const RunningSum before = sum_before(bins[0].total() + bins[1].total());
    if (unknown == 32) target = goal(before.total);
    cut.above += before.own;
    cut = next_digit(cut, target, shift);
  }
  return cut;
}

/// Each thread has one run's summary. Whatever takes a `floor` sees only the logits that reach it,
/// and reads only the runs that have one.
struct Logits {
  RunsOfLogits runs;
  Run own;

  /// Likely tokens tend to be neighbours, so neighbouring runs go to different warps.
  __device__ static int own_run() { return lane_index() * kSampleWarps + warp_index(); }

  __device__ bool own_reaches(float floor) const {
    return own_run() * runs.run_tokens < runs.count && own.largest >= floor;
  }

  /// The lanes of a warp together visit the runs of those of them that want it.
  template <typename Visitor>
  __device__ __forceinline__ static void for_runs(bool wanted, Visitor visit) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, wanted); left != 0; left &= left - 1) {
      visit((__ffs(static_cast<int>(left)) - 1) * kSampleWarps + warp_index());
    }
  }

  template <typename Visitor>
  __device__ __forceinline__ void for_each(float floor, Visitor visit) const {
    for_runs(own_reaches(floor), [&](int run) {
      runs.for_run(run, [&](int token, float logit) {
        if (logit >= floor) visit(token, logit);
      });
    });
  }

  template <typename T, typename Term>
  __device__ __forceinline__ T sum(float floor, Term term) const {
    T total = 0;
    for_each(floor, [&](int /*token*/, float logit) { total += term(logit); });
    return across_block(total, Sum{});
  }

  __device__ __forceinline__ float largest() const { return across_block(own.largest, Largest{}); }

  __device__ __forceinline__ int first_to_reach(float floor) const {
    int first = runs.count;
    for_each(floor, [&](int token, float /*logit*/) { first = min(first, token); });
    return -across_block(-first, Largest{});
  }

  /// A logit that the `count` best all reach, since so many runs do. It has 16 bits.
  __device__ __forceinline__ float floor_of(int count) const {
    uint32_t key = 0;
#pragma unroll 1
    for (uint32_t bit = 1U << 31; bit >= 1U << 16; bit /= 2) {
      if (__syncthreads_count(order_key(own.largest) >= (key | bit)) >= count) key |= bit;
    }
    // Keys below that of minus infinity are NaN.
    return logit_of(max(key, order_key(-kInfinity)));
  }

  /// `select_key` over the entries that the tokens make.
  template <typename MakeEntry, typename Goal>
  __device__ __forceinline__ Cut select(float floor, MakeEntry make_entry, Goal goal) const {
    const auto for_entries = [&](auto add) {
      for_each(floor, [&](int token, float logit) { add(make_entry(token, logit)); });
    };
    return select_key(for_entries, goal);
  }
};

}  // namespace lockstep::cuda
