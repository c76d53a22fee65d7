#include "parallel/weights/weight_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "core/fail.h"

namespace lockstep {
namespace {

template <size_t kSize>
void transpose_as(const std::byte* from, size_t pitch, size_t rows, size_t columns, void* to) {
  // A band of rows at a time, whose lines stay in the cache from one column to the next.
  constexpr size_t kBand = 16;
  for (size_t first = 0; first < rows; first += kBand) {
    for (size_t column = 0; column < columns; ++column) {
      for (size_t row = first; row < std::min(first + kBand, rows); ++row) {
        std::memcpy(static_cast<std::byte*>(to) + (column * rows + row) * kSize,
                    from + row * pitch + column * kSize, kSize);
      }
    }
  }
}

std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

bool has_infinity(std::span<const uint16_t> halves) {
  return std::ranges::any_of(halves, [](uint16_t bits) { return (bits & 0x7fff) == 0x7c00; });
}

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(std::shared_ptr<const Checkpoint> checkpoint, std::string place)
      : checkpoint_(std::move(checkpoint)), place_(std::move(place)) {}

  bool is_random() const override { return false; }

  const StoredTensor* find(const std::string& name) const override {
    for (const std::string& stored : spellings_of(name)) {
      if (const StoredTensor* tensor = checkpoint_->find(stored)) return tensor;
    }
    // `save_pretrained` gives Kimi K2.5's text layers the name of its vision layers.
    constexpr std::string_view kLayers = "model.layers.";
    if (!name.starts_with(kLayers)) return nullptr;
    return checkpoint_->find("language_model.model.blocks." + name.substr(kLayers.size()));
  }

  const StoredTensor& require(const std::string& name) const override {
    if (const StoredTensor* tensor = find(name)) return *tensor;
    reject("the weights in {} lack the tensor {}; check that they belong to its config.json",
           place_, name);
  }

  TensorReader open(const std::string& name, const std::vector<int64_t>& shape,
                    DType type) const override {
    const StoredTensor& tensor = require(name);
    if (!holds_floats(tensor)) {
      reject(
          "{}: the tensor {} is stored as {}; use a checkpoint that has it in float32, float16 or "
          "bfloat16",
          tensor.file, name, tensor.dtype_name);
    }
    require_shape(tensor, name, shape);
    const DType from = *tensor.dtype;
    const size_t pitch = shape.back() * size_of(from);
    return [&tensor, name, pitch, type, from](Range rows, Range columns, void* to) {
      const auto bytes = tensor.bytes.subspan(rows.first * pitch, rows.count * pitch);
      for (size_t row = 0; row < static_cast<size_t>(rows.count); ++row) {
        convert(bytes.data() + row * pitch + columns.first * size_of(from), from,
                static_cast<std::byte*>(to) + row * columns.count * size_of(type), type,
                columns.count);
      }
      if (type == DType::float16 && from != type &&
          has_infinity(
              {static_cast<const uint16_t*>(to), size_t{1} * rows.count * columns.count})) {
        reject("{}: the tensor {} has values too large for float16; use --dtype bfloat16",
               tensor.file, name);
      }
      Checkpoint::release_read(tensor.bytes, rows.first * pitch, bytes.size());
    };
  }

  uint64_t fingerprint() const override { return checkpoint_->fingerprint(); }

 private:
  std::shared_ptr<const Checkpoint> checkpoint_;
  std::string place_;
};

/// Each row is a window into one ring of random values, so a billion weights take under a second.
class DummyWeights final : public WeightSource {
 public:
  DummyWeights() : ring_(kRandomRingSize) {
    // Twelve even draws add up to a bell of deviation 1, and the same one in any standard library.
    std::mt19937 random(0);
    for (float& value : ring_) {
      double sum = -6;
      for (int draw = 0; draw < 12; ++draw) sum += static_cast<double>(random()) * 0x1p-32;
      value = static_cast<float>(sum * kDeviation);
    }
  }

  bool is_random() const override { return true; }
  const StoredTensor* find(const std::string&) const override { return nullptr; }
  const StoredTensor& require(const std::string& name) const override {
    fail("random weights have no tensor {}", name);
  }

  TensorReader open(const std::string& name, const std::vector<int64_t>&,
                    DType type) const override {
    const size_t size = size_of(type);
    std::vector<std::byte> ring(kRandomRingSize * size);
    convert(ring_.data(), DType::float32, ring.data(), type, kRandomRingSize);
    return [name, size, ring = std::move(ring)](Range rows, Range columns, void* to) {
      auto* out = static_cast<std::byte*>(to);
      for (int row = rows.first; row < rows.end(); ++row) {
        const uint64_t hash = XXH3_64bits_withSeed(name.data(), name.size(), row);
        copy_from_ring(ring, (hash % kRandomRingSize + columns.first) * size, columns.count * size,
                       out);
        out += columns.count * size;
      }
    };
  }

  uint64_t fingerprint() const override { return 0; }

 private:
  static constexpr double kDeviation = 0.02;
  std::vector<float> ring_;
};

}  // namespace

void transpose(const std::byte* from, size_t pitch, size_t rows, size_t columns, size_t size,
               void* to) {
  (size == 1   ? transpose_as<1>
   : size == 2 ? transpose_as<2>
               : transpose_as<4>)(from, pitch, rows, columns, to);
}

TensorReader transposed(TensorReader read, size_t size) {
  return [read = std::move(read), size](Range rows, Range columns, void* to) {
    std::vector<std::byte> stored(size * rows.count * columns.count);
    read(columns, rows, stored.data());
    transpose(stored.data(), size * rows.count, columns.count, rows.count, size, to);
  };
}

std::vector<std::string> spellings_of(const std::string& name) {
  std::vector<std::string> names = {name, "language_model." + name};
  if (name.starts_with("model.") || name.starts_with("transformer.")) {
    const std::string rest = name.substr(name.find('.') + 1);
    for (const char* start : {"model.language_model.", "language_model.", ""}) {
      names.push_back(start + rest);
    }
  }
  return names;
}

bool holds_floats(const StoredTensor& tensor) {
  return tensor.dtype == DType::float32 || tensor.dtype == DType::float16 ||
         tensor.dtype == DType::bfloat16;
}

void require_shape(const StoredTensor& tensor, const std::string& name,
                   const std::vector<int64_t>& shape) {
  if (squeezed(tensor.shape) == squeezed(shape)) return;
  reject("{}: the tensor {} has the shape [{}], but config.json implies [{}]; correct one",
         tensor.file, name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
}

void copy_from_ring(std::span<const std::byte> ring, size_t offset, size_t size, void* to) {
  auto* out = static_cast<std::byte*>(to);
  for (offset %= ring.size(); size > 0; offset = 0) {
    const size_t count = std::min(size, ring.size() - offset);
    out = std::copy_n(&ring[offset], count, out);
    size -= count;
  }
}

std::unique_ptr<WeightSource> make_stored_weights(std::shared_ptr<const Checkpoint> checkpoint,
                                                  std::string place) {
  return std::make_unique<StoredWeights>(std::move(checkpoint), std::move(place));
}

std::unique_ptr<WeightSource> make_dummy_weights() { return std::make_unique<DummyWeights>(); }

}  // namespace lockstep
