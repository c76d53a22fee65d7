#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "core/dtype.h"
#include "kernels/attention_args.h"
#include "kernels/layer_args.h"
#include "kernels/matrix_source.h"
#include "kernels/sample_args.h"

namespace lockstep {

class ExpertKernels;
class LatentKernels;
class LoraKernels;
class StateKernels;

/// Memory that its back end must outlive. It is aligned to 256 bytes, and starts with any content.
using Buffer = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

enum class Memory {
  device,
  cache,    ///< Device memory that is large and may stay mostly unused.
  staging,  ///< Host memory that `upload` and `download` can use without waiting.
};

/// A point in a back end's queue of work.
class Event {
 public:
  virtual ~Event() = default;
  /// Moves the event to the end of the queue.
  virtual void record() = 0;
  /// Returns once the work before the event is done. Calls `poll` meanwhile, which may throw.
  virtual void wait(const std::function<void()>& poll) = 0;
  /// The device's time between two finished events.
  virtual double seconds_since(const Event& earlier) const = 0;
};

/// One layer's share of the block pool.
struct CacheShape {
  DType dtype = DType::float16;
  int block_size = 0;  ///< A multiple of 16.
  int kv_heads = 0;
  int head_dim = 0;
};

/// What a back end chose, and the defaults that suit it.
struct BackendTraits {
  std::string description;  ///< For the log, such as "cpu (AVX2, 4 threads)".
  DType weight_type = DType::float32;
  DType activation_type = DType::float32;
  DType partial_type = DType::float64;  ///< Of the sums that ranks add up.
  DType cache_type = DType::float16;    ///< The default type for keys and values.
  int steps_in_flight = 1;              ///< 2 if the host can plan while the device computes.
  int max_logit_rows = 32;
  int default_batched_tokens = 512;
  /// Its libraries take memory on first use, so the largest step runs before the pool is sized.
  bool needs_warm_up = false;
  /// A matmul may round its activations to the weight type.
  bool rounds_matmul_inputs = false;
  bool packs_cache = false;     ///< See `CacheView::packed`.
  std::string instruction_set;  ///< Of a CPU, on which the bits depend.
  /// In a packed cache, a head's keys are [block_size / key_panel, head_dim, key_panel].
  int key_panel = 1;
};

/// The most that one rank's device was seen to do.
struct DeviceLimits {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

/// One rank's device. Work is queued in order and may finish after the call returns; only an
/// `Event` says that it has. One thread at a time may use a back end, though not always the same.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual const BackendTraits& traits() const = 0;

  /// Throws, with the numbers, if there is not enough. 0 bytes is allowed.
  virtual Buffer allocate(size_t bytes, Memory kind) = 0;
  /// The host side is staging memory, and stays as it is until a later event has finished.
  virtual void upload(const void* host, void* device, size_t bytes) = 0;
  virtual void download(const void* device, void* host, size_t bytes) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  /// How many more bytes fit if the device may be filled to the share `utilization`.
  virtual size_t spare_bytes(double utilization) = 0;

  /// Has finished with `source` when it returns.
  virtual std::unique_ptr<Matrix> pack(const MatrixSource& source) = 0;
  /// The size of one block's keys and values, and the view of `num_blocks` of them side by side.
  /// A block is [heads, keys or values, slots, head_dim], so attention reads runs of memory.
  static size_t block_bytes(const CacheShape& shape) {
    return 2 * size_of(shape.dtype) * shape.kv_heads * shape.block_size * shape.head_dim;
  }
  CacheView cache_view(const CacheShape& shape, void* data, int num_blocks) const {
    const int64_t run = int64_t{shape.block_size} * shape.head_dim;
    const PagedTensor keys{data, 2 * run * shape.kv_heads, shape.head_dim, 2 * run};
    PagedTensor values = keys;
    if (data != nullptr) values.data = static_cast<std::byte*>(data) + run * size_of(shape.dtype);
    return {keys, values, shape.dtype, num_blocks, shape.block_size, traits().packs_cache};
  }

  virtual void embed(const EmbedArgs& args) = 0;
  virtual void add_norm(const AddNormArgs& args) = 0;
  virtual void matmul(const MatmulArgs& args) = 0;
  virtual void activate(const ActivateArgs& args) = 0;
  virtual void rotary_angles(const RotaryAnglesArgs& args) = 0;
  virtual void mean_squares(const MeanSquaresArgs& args) = 0;
  virtual void rotate_and_cache(const RotateAndCacheArgs& args) = 0;
  virtual void attend(const AttendArgs& args) = 0;
  virtual void copy_rows(const CopyRowsArgs& args) = 0;
  virtual void copy_blocks(const CopyBlocksArgs& args) = 0;
  virtual void sample(const SampleArgs& args) = 0;

  // The operations that only one kind of block uses, each with a header of its own.
  virtual ExpertKernels& experts() = 0;
  virtual StateKernels& states() = 0;
  virtual LatentKernels& latents() = 0;
  /// Null if it cannot apply adapters.
  virtual LoraKernels* loras() { return nullptr; }

  /// The size, at most `limit`, to pad a decode batch to so that it can be replayed; or 0 not to.
  virtual int replay_size(int /*sequences*/, int /*limit*/) const { return 0; }
  /// Queues what `work` queues. That is the same whenever `size` is, so it may be recorded once.
  virtual void replay(int /*size*/, const std::function<void()>& work) { work(); }

  /// Drops the recorded replays, and gives back the memory that it keeps for later work.
  virtual void trim() {}

  /// The `cudaStream_t` that work is queued on, if there is one.
  virtual void* stream() { return nullptr; }

  /// Measures the device, in about a second. `together` is called around each trial, so that ranks
  /// that share a memory bus load it at the same time; every rank makes the same number of trials.
  virtual DeviceLimits measure_limits(const std::function<void()>& together) = 0;
};

}  // namespace lockstep
