#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "parallel/weights/weight_scheme.h"

namespace lockstep {

/// A stored matrix `name.weight`, [outputs, inputs], and the rows of it that this rank keeps.
struct Segment {
  std::string name;
  int outputs = 0;
  Range kept;
  bool precise = false;  ///< `--quantization int4` holds it as int8.
};

/// The share of a model's bytes that `--quantization int4` may add, to stay under 5 bits a weight.
inline constexpr double kPreciseBudget = 0.48 / 4.5;

/// How matrices are held.
struct WeightFormat {
  DType type = DType::float32;
  Quantization quantization = Quantization::none;  ///< What float weights become as they load.
  std::shared_ptr<const WeightScheme> scheme;      ///< Null unless the checkpoint is quantised.

  /// The form of a module that is stored as floats.
  WeightForm form_of_floats(Role role) const;
  /// The form of any module, as far as the settings tell.
  WeightForm form_of(const std::string& module, Role role) const;
  uint64_t bytes_of(const MatrixSource& matrix) const;
  /// As `plan` and the log give it.
  std::string name() const;
};

/// A linear layer and its shard rule. The kept rows of its segments are stacked: into one matrix,
/// unless they differ in form.
struct WeightSpec {
  std::vector<Segment> segments;
  int inputs = 0;
  Range kept_inputs;
  int unit = 0;  ///< Where the inputs are sharded: the unit that they are summed in.
  bool bias = false;
  bool transposed = false;  ///< Stored as [inputs, outputs].
  Role role = Role::linear;

  int kept_outputs() const;
  uint64_t kept_elements() const { return uint64_t{1} * kept_outputs() * kept_inputs.count; }
  /// With its bias, which is held as float32.
  uint64_t kept_bytes(const WeightFormat& format) const;
};

/// A matrix that gives some of a linear layer's outputs.
struct MatrixPart {
  std::unique_ptr<Matrix> matrix;
  Range outputs;
};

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
  WeightLoader(const WeightSource& source, Backend& backend, WeightFormat format)
      : source_(source), backend_(backend), format_(std::move(format)) {}

  /// One for each run of segments that have the same form.
  std::vector<MatrixPart> matrices(const WeightSpec& spec) const;
  /// Of a spec with one segment.
  std::unique_ptr<Matrix> matrix(const WeightSpec& spec) const {
    return std::move(matrices(spec).front().matrix);
  }
  DeviceVector bias(const WeightSpec& spec) const;

  DeviceVector upload(std::span<const float> values) const { return {backend_, values}; }

  bool has(const std::string& name) const { return source_.find(name) != nullptr; }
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

  /// A module in the form that it is held in. With `Role::plain`, that is the weight type. Only
  /// floats are ever stored transposed.
  ModuleReader open(const Module& module, Role role, bool is_transposed = false) const;
  /// The two halves of that. The first gives nothing for a module that is stored as floats.
  std::optional<ModuleReader> open_coded(const Module& module, Role role) const;
  ModuleReader from_floats(TensorReader read, const Module& module, Role role) const;

  Backend& backend() const { return backend_; }
  const WeightSource& source() const { return source_; }
  const WeightFormat& format() const { return format_; }

 private:
  const WeightSource& source_;
  Backend& backend_;
  WeightFormat format_;
};

}  // namespace lockstep
