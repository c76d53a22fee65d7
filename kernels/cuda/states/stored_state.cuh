#pragma once

#include "kernels/cuda/divisor.cuh"
#include "kernels/state_kernels.h"

namespace lockstep::cuda {

/// Finds the floats of one layer's states in the pool.
class StoredStates {
 public:
  StoredStates(const StateView& view, const StateBatch& batch)
      : view_(view), tables_(batch.block_tables), piece_(view.piece), slabs_(view.slabs) {}

  /// `table` is one of a `StateSpan`'s. An aligned run of four floats is never split.
  __device__ float* at(int table, int index) const {
    const int piece = piece_.quotient(view_.first + index);
    const int entry = slabs_.quotient(piece);
    const int64_t block =
        int64_t{piece - entry * view_.slabs} * view_.num_blocks + tables_[table + entry];
    return view_.pool + block * view_.piece + (view_.first + index - piece * view_.piece);
  }

 private:
  StateView view_;
  const int32_t* tables_;
  Divisor piece_;
  Divisor slabs_;
};

}  // namespace lockstep::cuda
