#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>

#include "kernels/cuda/queue.h"

namespace lockstep::cuda {

/// Dense rows of weights, as in the checkpoint.
struct DeviceMatrix final : Matrix {
  Buffer data;
  int outputs = 0;
  int inputs = 0;
};

/// Streams weights to the device: the host fills one pinned buffer while the other crosses the bus.
class MatrixLoader {
 public:
  MatrixLoader(const Queue& queue, DType type);

  std::unique_ptr<Matrix> load(const MatrixSource& source);
  /// The same into device memory that has room for `bytes_of` the source.
  void load_into(const MatrixSource& source, std::byte* to);
  size_t bytes_of(const MatrixSource& source) const;

  /// Many threads may call it at once.
  using Writer = std::function<void(int first, int count, std::byte* to)>;
  void load_rows(int count, size_t row_bytes, const Writer& write, std::byte* to);
  void send(std::span<const std::byte> bytes, std::byte* to);
  std::shared_ptr<std::byte> allocate(size_t bytes) const;

 private:
  struct Stage {
    explicit Stage(const Queue& queue) : sent(queue) {}

    Buffer memory;
    size_t bytes = 0;
    CudaEvent sent;
  };

  /// A matrix as a run of equal items, which many threads may write to host memory at once.
  struct Items {
    int count = 0;
    size_t bytes = 0;  ///< Of each.
    size_t bytes_per_thread = 0;
    Writer write;

    void write_in_threads(int first, int run, std::byte* to) const;
  };

  Items items_of(const MatrixSource& source) const;
  void load_items(const Items& items, std::byte* to);
  /// The older stage, once it is free and large enough.
  Stage& next_stage(size_t bytes);

  const Queue& queue_;
  DType type_;
  std::array<Stage, 2> stages_;
  size_t turn_ = 0;
};

}  // namespace lockstep::cuda
