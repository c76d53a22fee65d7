#include "parallel/weights/module_tensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/fail.h"

namespace lockstep {
namespace {

/// Up to this size, dropping pages after each read would only fault them in again and again.
constexpr size_t kSmallBytes = size_t{1} << 20;

/// One matrix in a mapped file.
class MappedMatrix {
 public:
  MappedMatrix(const StoredTensor& tensor, std::span<const std::byte> bytes, size_t rows,
               size_t element)
      : tensor_(tensor), bytes_(bytes), pitch_(bytes.size() / rows), element_(element) {}
  ~MappedMatrix() { Checkpoint::release_around(tensor_, bytes_); }
  MappedMatrix(const MappedMatrix&) = delete;
  MappedMatrix& operator=(const MappedMatrix&) = delete;

  void read(Range rows, Range columns, void* to) const {
    const size_t size = columns.count * element_;
    const std::byte* from = start_of(rows, columns);
    for (int row = 0; row < rows.count; ++row)
      std::memcpy(static_cast<std::byte*>(to) + row * size, from + row * pitch_, size);
    if (bytes_.size() > kSmallBytes)
      Checkpoint::release_read(bytes_, rows.first * pitch_, rows.count * pitch_);
  }

  /// A few rows of the transpose touch all of its pages, so those stay.
  void read_turned(Range columns, Range rows, void* to) const {
    transpose(start_of(rows, columns), pitch_, rows.count, columns.count, element_, to);
  }

 private:
  const std::byte* start_of(Range rows, Range columns) const {
    return bytes_.data() + rows.first * pitch_ + columns.first * element_;
  }

  const StoredTensor& tensor_;
  std::span<const std::byte> bytes_;
  size_t pitch_;
  size_t element_;
};

}  // namespace

std::string ModuleTensors::name_of(std::string_view part) const {
  constexpr std::string_view kWeight = "weight";
  if (module_.stacked > 0 && part.starts_with(kWeight))
    return module_.name + std::string(part.substr(kWeight.size()));
  return fmt::format("{}.{}", module_.name, part);
}

std::string_view ModuleTensors::either(std::initializer_list<std::string_view> parts) const {
  const auto* found = std::ranges::find_if(parts, [&](auto part) { return find(part) != nullptr; });
  return found != parts.end() ? *found : *parts.begin();
}

std::string_view ModuleTensors::coded_part() const {
  const std::string_view part = either({"weight_packed", "weight_blocks", "qweight", "weight"});
  const StoredTensor* tensor = find(part);
  return !tensor || (part == "weight" && holds_floats(*tensor)) ? std::string_view() : part;
}

Plane ModuleTensors::plane(std::string_view part, Types types, std::vector<int64_t> shape) const {
  return open(part, types, std::move(shape), false);
}

Plane ModuleTensors::turned(std::string_view part, Types types, std::vector<int64_t> shape) const {
  return open(part, types, std::move(shape), true);
}

Plane ModuleTensors::open(std::string_view part, Types types, std::vector<int64_t> shape,
                          bool turn) const {
  const std::string name = name_of(part);
  const StoredTensor& tensor = source_.require(name);
  if (std::ranges::count(types, tensor.dtype_name) == 0) {
    complain(part,
             fmt::format("is stored as {}, but the quantisation settings imply {}; correct one",
                         tensor.dtype_name, fmt::join(types.begin(), types.end(), " or ")));
  }
  if (module_.turned) std::ranges::reverse(shape);
  const auto rows = static_cast<size_t>(shape.front());
  if (module_.stacked > 0) shape.insert(shape.begin(), module_.stacked);
  require_shape(tensor, name, shape);

  const size_t element = size_of(tensor.dtype.value_or(DType::uint8));
  const size_t size = tensor.bytes.size() / std::max(module_.stacked, 1);
  const auto matrix = std::make_shared<MappedMatrix>(
      tensor, tensor.bytes.subspan(module_.index * size, size), rows, element);
  const auto read = turn != module_.turned ? &MappedMatrix::read_turned : &MappedMatrix::read;
  return {std::bind_front(read, matrix), tensor.dtype_name, element};
}

void ModuleTensors::complain(std::string_view part, std::string_view problem) const {
  reject("{}: the tensor {} {}", find(part)->file, name_of(part), problem);
}

}  // namespace lockstep
