#pragma once

#include <functional>
#include <map>

#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// Decode steps recorded as CUDA graphs, at a few batch sizes.
class Graphs {
 public:
  /// Generously, what the driver takes for all the graphs of a large model.
  static constexpr size_t kReserveBytes = 384 << 20;

  explicit Graphs(const Queue& queue) : queue_(queue) {}

  /// See `GpuBackend`. A replay of a size that has no graph runs the work, and then records it.
  static int padded_size(int sequences, int limit);
  void replay(int size, const std::function<void()>& work);
  void record(int size, const std::function<void()>& work);

  void clear() { graphs_.clear(); }

 private:
  using Graph = Handle<cudaGraphExec_t, cudaGraphExecDestroy>;

  const Queue& queue_;
  std::map<int, Graph> graphs_;
};

}  // namespace lockstep::cuda
