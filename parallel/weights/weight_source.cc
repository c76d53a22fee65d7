#include "parallel/weights/weight_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "core/checkpoint/safetensors.h"
#include "core/fail.h"

namespace lockstep {
namespace {

/// A fault may map this much around the page that was touched, rows already released included.
constexpr size_t kMappedAround = size_t{2} << 20;

/// Without dimensions of 1, which tools add and drop freely on vectors and scalars.
std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

bool has_infinity(std::span<const uint16_t> halves) {
  return std::ranges::any_of(halves, [](uint16_t bits) { return (bits & 0x7fff) == 0x7c00; });
}

class StoredWeights final : public WeightSource {
 public:
  StoredWeights(const std::filesystem::path& folder, const TensorFilter& unread)
      : folder_(folder), checkpoint_(folder, unread) {}

  std::optional<DType> stored_type(const std::string& name) const override {
    const StoredTensor* tensor = find(name);
    if (!tensor) return std::nullopt;
    const DType type = tensor->dtype.value_or(DType::uint8);
    if (type != DType::float32 && type != DType::float16 && type != DType::bfloat16) {
      reject("{}: the tensor {} is stored as {}; use a float32, float16 or bfloat16 checkpoint",
             tensor->file, name, tensor->dtype_name);
    }
    return type;
  }

  TensorReader open(const std::string& name, const std::vector<int64_t>& shape,
                    DType type) const override {
    const std::optional<DType> stored = stored_type(name);
    if (!stored) {
      reject("the weights in {} lack the tensor {}; check that they belong to its config.json",
             folder_.string(), name);
    }
    const StoredTensor& tensor = *find(name);
    if (squeezed(tensor.shape) != squeezed(shape)) {
      reject("{}: the tensor {} has the shape [{}], but config.json implies [{}]; correct one",
             tensor.file, name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
    }
    const size_t pitch = shape.back() * size_of(*stored);
    return [&tensor, name, pitch, type, from = *stored](Range rows, Range columns, void* to) {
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
      const size_t behind = std::min(rows.first * pitch, kMappedAround);
      Checkpoint::release({bytes.data() - behind, behind + bytes.size()});
    };
  }

  uint64_t fingerprint() const override { return checkpoint_.fingerprint(); }

 private:
  /// A model that was saved without its head lacks the first part of each name, and one inside a
  /// multimodal model has more.
  const StoredTensor* find(const std::string& name) const {
    std::vector<std::string> names = {name, "language_model." + name};
    if (name.starts_with("model.") || name.starts_with("transformer.")) {
      const std::string rest = name.substr(name.find('.') + 1);
      for (const char* start : {"model.language_model.", "language_model.", ""}) {
        names.push_back(start + rest);
      }
    }
    // `save_pretrained` gives Kimi K2.5's text layers the name of its vision layers.
    if (constexpr std::string_view kLayers = "model.layers."; name.starts_with(kLayers)) {
      names.push_back("language_model.model.blocks." + name.substr(kLayers.size()));
    }
    for (const std::string& stored : names) {
      if (const StoredTensor* tensor = checkpoint_.find(stored)) return tensor;
    }
    return nullptr;
  }

  std::filesystem::path folder_;
  Checkpoint checkpoint_;
};

/// Each row is a window into one ring of random values, so a billion weights take under a second.
class DummyWeights final : public WeightSource {
 public:
  DummyWeights() : ring_(kRingSize) {
    // Twelve even draws add up to a bell of deviation 1, and the same one in any standard library.
    std::mt19937 random(0);
    for (float& value : ring_) {
      double sum = -6;
      for (int draw = 0; draw < 12; ++draw) sum += static_cast<double>(random()) * 0x1p-32;
      value = static_cast<float>(sum * kDeviation);
    }
  }

  std::optional<DType> stored_type(const std::string&) const override { return std::nullopt; }

  TensorReader open(const std::string& name, const std::vector<int64_t>&,
                    DType type) const override {
    const size_t size = size_of(type);
    std::vector<std::byte> ring(kRingSize * size);
    convert(ring_.data(), DType::float32, ring.data(), type, kRingSize);
    return [name, size, ring = std::move(ring)](Range rows, Range columns, void* to) {
      auto* out = static_cast<std::byte*>(to);
      for (int row = rows.first; row < rows.end(); ++row) {
        size_t at =
            (XXH3_64bits_withSeed(name.data(), name.size(), row) + columns.first) % kRingSize;
        for (size_t left = columns.count; left > 0; at = 0) {
          const size_t count = std::min(left, kRingSize - at);
          std::memcpy(out, &ring[at * size], count * size);
          out += count * size;
          left -= count;
        }
      }
    };
  }

  uint64_t fingerprint() const override { return 0; }

 private:
  static constexpr double kDeviation = 0.02;
  static constexpr size_t kRingSize = size_t{1} << 16;
  std::vector<float> ring_;
};

}  // namespace

std::unique_ptr<WeightSource> open_stored_weights(const std::filesystem::path& folder,
                                                  const TensorFilter& unread) {
  return std::make_unique<StoredWeights>(folder, unread);
}

std::unique_ptr<WeightSource> make_dummy_weights() { return std::make_unique<DummyWeights>(); }

}  // namespace lockstep
