#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/checkpoint/tensor_filter.h"
#include "core/dtype.h"
#include "parallel/weights/shard_plan.h"

namespace lockstep {

/// Writes a rectangle of a tensor densely to host memory. A vector is one row. Thread-safe.
using TensorReader = std::function<void(Range rows, Range columns, void* to)>;

/// Where a model's weights come from. A rank reads only the rectangles that it keeps.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  /// The type that a tensor is stored in; nothing if it is not stored.
  virtual std::optional<DType> stored_type(const std::string& name) const = 0;
  /// A reader that converts to `type`. Throws if the tensor is missing or has another shape.
  virtual TensorReader open(const std::string& name, const std::vector<int64_t>& shape,
                            DType type) const = 0;
  virtual uint64_t fingerprint() const = 0;
};

/// The `unread` tensors count as absent.
std::unique_ptr<WeightSource> open_stored_weights(const std::filesystem::path& folder,
                                                  const TensorFilter& unread = {});

/// Seeded random weights of any name and shape, the same however they are sharded.
std::unique_ptr<WeightSource> make_dummy_weights();

}  // namespace lockstep
