#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/checkpoint/safetensors.h"
#include "core/dtype.h"
#include "parallel/weights/shard_plan.h"

namespace lockstep {

/// Writes a rectangle of a tensor densely to host memory. A vector is one row. Thread-safe.
using TensorReader = std::function<void(Range rows, Range columns, void* to)>;

/// Writes `rows` of so many `columns`, whose elements have `size` bytes, as dense columns.
void transpose(const std::byte* from, size_t pitch, size_t rows, size_t columns, size_t size,
               void* to);
/// A reader of the transpose of what `read` gives, whose elements have `size` bytes.
TensorReader transposed(TensorReader read, size_t size);

/// What a checkpoint may call a tensor or a module. A model that was saved without its head lacks
/// the first part of each name, and one inside a multimodal model has more.
std::vector<std::string> spellings_of(const std::string& name);

/// Whether it is float32, float16 or bfloat16.
bool holds_floats(const StoredTensor& tensor);
/// Throws for another shape. Tools add and drop dimensions of 1 freely, so those do not count.
void require_shape(const StoredTensor& tensor, const std::string& name,
                   const std::vector<int64_t>& shape);

/// Where a model's weights come from. A rank reads only the rectangles that it keeps.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  /// Random weights have no stored tensors, but `open` gives any.
  virtual bool is_random() const = 0;
  /// Null if it is not stored.
  virtual const StoredTensor* find(const std::string& name) const = 0;
  /// Throws if it is not stored.
  virtual const StoredTensor& require(const std::string& name) const = 0;
  /// Whether a module's matrix is stored, in any format.
  bool has_module(const std::string& name) const {
    return find(name + ".weight") || find(name + ".weight_packed") || find(name + ".qweight");
  }
  /// A reader that converts to `type`. Throws unless the tensor is there, as floats of this shape.
  virtual TensorReader open(const std::string& name, const std::vector<int64_t>& shape,
                            DType type) const = 0;
  virtual uint64_t fingerprint() const = 0;
};

/// Errors say that the tensors are "in" `place`.
std::unique_ptr<WeightSource> make_stored_weights(std::shared_ptr<const Checkpoint> checkpoint,
                                                  std::string place);

/// Seeded random weights of any name and shape, the same however they are sharded.
std::unique_ptr<WeightSource> make_dummy_weights();

/// Each row of random weights is a window into a ring of so many.
inline constexpr size_t kRandomRingSize = size_t{1} << 16;
void copy_from_ring(std::span<const std::byte> ring, size_t offset, size_t size, void* to);

}  // namespace lockstep
