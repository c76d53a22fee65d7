#include "parallel/weights/weights.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "kernels/quantized/format.h"

namespace lockstep {

namespace {

template <size_t kSize>
void transpose(const std::byte* from, size_t rows, size_t columns, void* to) {
  // A band of rows at a time, whose lines stay in the cache from one column to the next.
  constexpr size_t kBand = 32;
  for (size_t first = 0; first < rows; first += kBand) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = first; row < std::min(first + kBand, rows); ++row) {
        std::memcpy(static_cast<std::byte*>(to) + (column * rows + row) * kSize,
                    from + (row * columns + column) * kSize, kSize);
      }
    }
  }
}

}  // namespace

int WeightSpec::kept_outputs() const {
  int outputs = 0;
  for (const Segment& segment : segments) outputs += segment.kept.count;
  return outputs;
}

uint64_t WeightSpec::kept_bytes(WeightFormat format) const {
  uint64_t bytes = kept_elements() * size_of(format.type);
  if (quantizable && format.quantization != Quantization::none) {
    bytes = quantized::Layout({.outputs = kept_outputs(),
                               .inputs = kept_inputs.count,
                               .form = {format.quantization},
                               .unit = unit})
                .bytes();
  }
  return bytes + (bias ? kept_outputs() * sizeof(float) : 0);
}

TensorReader transposed(TensorReader read, size_t size) {
  return [read = std::move(read), size](Range rows, Range columns, void* to) {
    std::vector<std::byte> stored(size * rows.count * columns.count);
    read(columns, rows, stored.data());
    (size == 2 ? transpose<2> : transpose<4>)(stored.data(), columns.count, rows.count, to);
  };
}

Buffer upload(Backend& backend, std::span<const std::byte> bytes) {
  Buffer memory = backend.allocate(bytes.size(), Memory::device);
  if (bytes.empty()) return memory;
  const Buffer staging = backend.allocate(bytes.size(), Memory::staging);
  std::ranges::copy(bytes, staging.get());
  backend.upload(staging.get(), memory.get(), bytes.size());
  const std::unique_ptr<Event> uploaded = backend.make_event();
  uploaded->record();
  uploaded->wait([] {});
  return memory;
}

/// A reader of [outputs, inputs], however the matrix is stored.
TensorReader WeightLoader::open(const WeightSpec& spec, const Segment& segment) const {
  const DType type = backend_.traits().weight_type;
  const std::string name = segment.name + ".weight";
  if (!spec.transposed) return source_.open(name, {segment.outputs, spec.inputs}, type);
  return transposed(source_.open(name, {spec.inputs, segment.outputs}, type), size_of(type));
}

bool WeightLoader::has(const std::string& name, const std::vector<int64_t>& shape) const {
  try {
    return has(name) && tensor(name, shape);
  } catch (const Error&) {
    return false;
  }
}

std::vector<float> WeightLoader::row(const std::string& name, const std::vector<int64_t>& shape,
                                     int index) const {
  std::vector<float> values(shape.back());
  source_.open(name, shape, DType::float32)({index, 1}, {0, static_cast<int>(shape.back())},
                                            values.data());
  return values;
}

std::unique_ptr<Matrix> WeightLoader::matrix(const WeightSpec& spec) const {
  const DType type = backend_.traits().weight_type;
  std::vector<TensorReader> readers;
  readers.reserve(spec.segments.size());
  for (const Segment& segment : spec.segments) readers.push_back(open(spec, segment));
  const size_t pitch = spec.kept_inputs.count * size_of(type);
  const auto read = [&](int first_row, int count, void* to) {
    int start = 0;  // Of the segment, in the stacked matrix.
    for (size_t i = 0; i < readers.size(); ++i) {
      const Range kept = spec.segments[i].kept;
      const int first = std::max(first_row, start);
      const int end = std::min(first_row + count, start + kept.count);
      if (first < end) {
        readers[i]({kept.first + first - start, end - first}, spec.kept_inputs,
                   static_cast<std::byte*>(to) + (first - first_row) * pitch);
      }
      start += kept.count;
    }
  };
  return backend_.pack({.outputs = spec.kept_outputs(),
                        .inputs = spec.kept_inputs.count,
                        .read = read,
                        .form = {spec.quantizable ? quantization_ : Quantization::none},
                        .unit = spec.unit});
}

DeviceVector WeightLoader::bias(const WeightSpec& spec) const {
  if (!spec.bias) return {};
  std::vector<float> values;
  for (const Segment& segment : spec.segments) {
    const std::vector<float> part = floats(segment.name + ".bias", {segment.outputs}, segment.kept);
    values.insert(values.end(), part.begin(), part.end());
  }
  return {backend_, values};
}

std::vector<float> WeightLoader::floats(const std::string& name, const std::vector<int64_t>& shape,
                                        Range columns) const {
  const TensorReader read = source_.open(name, shape, DType::float32);
  const Range rows{0, shape.size() > 1 ? static_cast<int>(shape.front()) : 1};
  std::vector<float> values(size_t{1} * rows.count * columns.count);
  if (!values.empty()) read(rows, columns, values.data());
  return values;
}

}  // namespace lockstep
