#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/checkpoint/safetensors.h"
#include "parallel/weights/weight_source.h"

namespace lockstep {

/// A matrix [outputs, inputs] in a checkpoint.
struct Module {
  std::string name;  ///< Without `.weight`. That of a stack is its tensor's whole name.
  int outputs = 0;
  int inputs = 0;
  int stacked = 0;  ///< Above 0, each tensor holds this many experts' matrices.
  int index = 0;
  bool turned = false;  ///< Each of a stack's matrices, of any kind, is transposed.
};

/// A tensor of two dimensions, read in the type that it is stored in. Its pages leave memory when
/// its last reader goes, and those of a large one as they are read.
struct Plane {
  TensorReader read;
  std::string_view type;  ///< As the file spells it.
  size_t element = 0;
};

/// The tensors of one module, by the last part of their names, such as `weight_scale`.
class ModuleTensors {
 public:
  using Types = std::initializer_list<std::string_view>;

  ModuleTensors(const WeightSource& source, Module module)
      : source_(source), module_(std::move(module)) {}

  int outputs() const { return module_.outputs; }
  int inputs() const { return module_.inputs; }
  const Module& module() const { return module_; }
  const WeightSource& source() const { return source_; }

  std::string name_of(std::string_view part) const;
  const StoredTensor* find(std::string_view part) const { return source_.find(name_of(part)); }
  /// The first of these parts that is there, or else the first.
  std::string_view either(std::initializer_list<std::string_view> parts) const;
  /// The part that holds the matrix as codes, or nothing if it is float or missing.
  std::string_view coded_part() const;

  /// Throws unless the part is there, in one of these types and of this shape. All dimensions but
  /// the first count as columns.
  Plane plane(std::string_view part, Types types, std::vector<int64_t> shape) const;
  /// The same, read as its transpose.
  Plane turned(std::string_view part, Types types, std::vector<int64_t> shape) const;

  /// Throws "FILE: the tensor NAME PROBLEM", of a part that is there.
  [[noreturn]] void complain(std::string_view part, std::string_view problem) const;

 private:
  Plane open(std::string_view part, Types types, std::vector<int64_t> shape, bool turn) const;

  const WeightSource& source_;
  Module module_;
};

}  // namespace lockstep
