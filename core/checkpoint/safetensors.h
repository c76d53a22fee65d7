#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/checkpoint/tensor_filter.h"
#include "core/dtype.h"

namespace lockstep {

/// One tensor of a mapped file, row-major. Its bytes need not be aligned.
struct StoredTensor {
  std::optional<DType> dtype;  ///< Empty for a type that we do not read.
  std::string dtype_name;      ///< As the file spells it.
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
  std::string_view file;  ///< Its path.
};

/// The tensors of a model folder: one safetensors file, or shards with an index.
class Checkpoint {
 public:
  /// Maps the files and checks their headers. No tensor data is read. The `unread` tensors count
  /// as absent, and a shard that has no others need not be there.
  explicit Checkpoint(const std::filesystem::path& folder, const TensorFilter& unread = {});
  ~Checkpoint();

  /// Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;

  /// Takes pages that have been read out of the resident set. They can still be read again.
  static void release(std::span<const std::byte> bytes);

  /// Changes when the weights do, and not when the folder is moved or copied. Hashes the headers
  /// and a sample of every tensor, or for an expert with tensors of its own, of one of those.
  uint64_t fingerprint() const;

 private:
  struct Files;
  std::unique_ptr<Files> files_;
};

}  // namespace lockstep
