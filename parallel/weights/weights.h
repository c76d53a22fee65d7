#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "parallel/weights/weight_source.h"

namespace lockstep {

/// A stored matrix `name.weight`, [outputs, inputs], and the rows of it that this rank keeps.
struct Segment {
  std::string name;
  int outputs = 0;
  Range kept;
};

/// How matrices are held.
struct WeightFormat {
  DType type = DType::float32;
  Quantization quantization = Quantization::none;
};

/// A linear layer and its shard rule. The kept rows of its segments are stacked into one matrix.
struct WeightSpec {
  std::vector<Segment> segments;
  int inputs = 0;
  Range kept_inputs;
  int unit = 0;  ///< Where the inputs are sharded: the unit that they are summed in.
  bool bias = false;
  bool transposed = false;  ///< Stored as [inputs, outputs].
  bool quantizable = true;

  int kept_outputs() const;
  uint64_t kept_elements() const { return uint64_t{1} * kept_outputs() * kept_inputs.count; }
  /// With its bias, which is held as float32.
  uint64_t kept_bytes(WeightFormat format) const;
};

/// A reader of the transpose of what `read` gives, whose elements have `size` bytes.
TensorReader transposed(TensorReader read, size_t size);

/// A copy in device memory, which is there on return.
Buffer upload(Backend& backend, std::span<const std::byte> bytes);

/// A float32 vector on the device. One that was never loaded is null.
class DeviceVector {
 public:
  DeviceVector() = default;
  DeviceVector(Backend& backend, std::span<const float> values)
      : memory_(upload(backend, std::as_bytes(values))) {}

  const float* get() const { return reinterpret_cast<const float*>(memory_.get()); }

 private:
  Buffer memory_;
};

/// Moves one rank's share of the weights to its device.
class WeightLoader {
 public:
  WeightLoader(const WeightSource& source, Backend& backend, Quantization quantization)
      : source_(source), backend_(backend), quantization_(quantization) {}

  std::unique_ptr<Matrix> matrix(const WeightSpec& spec) const;
  DeviceVector bias(const WeightSpec& spec) const;

  DeviceVector upload(std::span<const float> values) const { return {backend_, values}; }

  bool has(const std::string& name) const { return source_.stored_type(name).has_value(); }
  bool has(const std::string& name, const std::vector<int64_t>& shape) const;
  /// A reader in the weight type. All dimensions but the last count as rows.
  TensorReader tensor(const std::string& name, const std::vector<int64_t>& shape) const {
    return source_.open(name, shape, backend_.traits().weight_type);
  }
  /// One row of a matrix.
  std::vector<float> row(const std::string& name, const std::vector<int64_t>& shape,
                         int index) const;
  /// Some columns of a small tensor of one or two dimensions.
  std::vector<float> floats(const std::string& name, const std::vector<int64_t>& shape,
                            Range columns) const;

  Backend& backend() const { return backend_; }

 private:
  TensorReader open(const WeightSpec& spec, const Segment& segment) const;

  const WeightSource& source_;
  Backend& backend_;
  Quantization quantization_;
};

}  // namespace lockstep
