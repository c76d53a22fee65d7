#pragma once

#include "kernels/cuda/sampling/logits.cuh"
#include "kernels/sample_args.h"

namespace lockstep::cuda {

/// Turns a row's logits into log-probabilities.
struct Normaliser {
  float largest = 0;
  float coldness = 1;
  float floor = -kInfinity;  ///< Tokens below it are out.
  float log_sum = 0;

  __device__ float scaled(float logit) const { return (logit - largest) * coldness; }
  __device__ float likelihood(float logit) const { return __expf(scaled(logit)); }
  __device__ float logprob(float logit) const {
    return logit < floor ? -kInfinity : scaled(logit) - log_sum;
  }
};

/// Lists a row's best tokens. Until the last step, `logprob` holds the logit.
class TopTokens {
 public:
  __device__ TopTokens(ScoredToken* list, int count) : list_(list), count_(count) {}

  __device__ __forceinline__ void fill(const Logits& logits, const Normaliser& normaliser) const {
    if (count_ == 0) return;
    gather(logits);
    sort();
    for (int i = thread_index(); i < count_; i += kSampleThreads) list_[i].rank = rank_at(i);
    __syncthreads();
    for (int i = thread_index(); i < count_; i += kSampleThreads) {
      list_[i].logprob = normaliser.logprob(list_[i].logprob);
    }
  }

 private:
  __device__ __forceinline__ void gather(const Logits& logits) const {
    uint32_t& listed = sample_shared().listed;
    if (thread_index() == 0) listed = 0;
    const auto wanted = static_cast<Weight>(count_);
    const Cut cut = logits.select(
        logits.floor_of(count_), [](int, float logit) { return Entry{order_key(logit), 1}; },
        [&](Weight) { return wanted; });
    const float floor = logit_of(cut.key);
    // Among tokens that tie for the last places, a second selection finds the lowest.
    uint32_t last_tied = ~0U;
    if (cut.above + cut.equal > wanted) {
      const auto tied = [&](int token, float logit) {
        return Entry{~static_cast<uint32_t>(token), order_key(logit) == cut.key ? 1U : 0U};
      };
      last_tied = ~logits.select(floor, tied, [&](Weight) { return wanted - cut.above; }).key;
    }
    logits.for_each(floor, [&](int token, float logit) {
      if (logit > floor || static_cast<uint32_t>(token) <= last_tied) {
        list_[atomicAdd(&listed, 1U)] = {token, logit, 0};
      }
    });
    __syncthreads();
  }

  /// A bitonic sort whose comparisons all point one way, so that any length will do.
  __device__ __forceinline__ void sort() const {
    for (int run = 2; run < 2 * count_; run *= 2) {
      exchange(run - 1);
      for (int distance = run / 4; distance > 0; distance /= 2) exchange(distance);
    }
  }

  __device__ __forceinline__ void exchange(int flipped_bits) const {
    for (int i = thread_index(); i < count_; i += kSampleThreads) {
      const int other = i ^ flipped_bits;
      if (other < i || other >= count_) continue;
      const ScoredToken first = list_[i];
      const ScoredToken second = list_[other];
      if (second.logprob > first.logprob ||
          (second.logprob == first.logprob && second.token < first.token)) {
        list_[i] = second;
        list_[other] = first;
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ int rank_at(int index) const {
    int low = 0;
    for (int high = index; low < high;) {
      const int middle = (low + high) / 2;
      if (list_[middle].logprob > list_[index].logprob) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low + 1;
  }

  ScoredToken* list_;
  int count_;
};

}  // namespace lockstep::cuda
