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

class Descriptor;

/// One tensor of a mapped file, row-major. Its bytes need not be aligned.
struct StoredTensor {
  std::optional<DType> dtype;  ///< Empty for I8, F8_E8M0 and types that we do not read.
  std::string dtype_name;      ///< As the file spells it.
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
  std::string_view file;               ///< Its path.
  std::span<const std::byte> mapping;  ///< All of that file.
};

/// The tensors of a model folder: one safetensors file, or shards with an index.
class Checkpoint {
 public:
  /// Maps the files and checks their headers. No tensor data is read. The `unread` tensors count
  /// as absent, and a shard that has no others need not be there.
  explicit Checkpoint(const std::filesystem::path& folder, const TensorFilter& unread = {});
  /// The tensors of one file in a folder.
  static std::unique_ptr<Checkpoint> of_file(const std::filesystem::path& folder, const char* name);
  /// One open file, which errors call `name`.
  Checkpoint(const Descriptor& file, const std::string& name);
  /// The tensors of both, but for the `unread`. Where they share a name, it is the newer one's.
  /// `older` may be null.
  Checkpoint(const Checkpoint* older, const Checkpoint& newer, const TensorFilter& unread);
  ~Checkpoint();

  /// Null if there is no such tensor.
  const StoredTensor* find(const std::string& name) const;
  std::vector<std::string> names() const;
  /// A file that has been written to since it was mapped, or else empty. Reading such a one gives
  /// other values, or a crash. One that was deleted, or replaced by another, is still whole.
  std::string overwritten_file() const;
  /// Sorted.
  std::vector<std::string> tensor_names() const;

  /// Takes pages that have been read out of the resident set. They can still be read again.
  static void release(std::span<const std::byte> bytes);
  /// The same for a run of a matrix that is read in order, and for what that mapped again before
  /// it.
  static void release_read(std::span<const std::byte> matrix, size_t offset, size_t size);
  /// The same for a part of a tensor, and for what reading it mapped of its neighbours.
  static void release_around(const StoredTensor& tensor, std::span<const std::byte> part);

  /// Changes when the weights do, and not when the folder is moved or copied. Hashes the headers
  /// and a sample of every tensor, or for an expert with tensors of its own, of one of those.
  uint64_t fingerprint() const;

 private:
  struct Files;
  Checkpoint();
  std::unique_ptr<Files> files_;
};

}  // namespace lockstep
