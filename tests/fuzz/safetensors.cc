// Parts: a weights file, or with an index two shards; then the index.

#include "core/checkpoint/safetensors.h"

#include <algorithm>

#include "core/checkpoint/weight_files.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

/// A file that starts with its header gets the right length before it, which a mutation of the
/// header would otherwise spoil. The header is its first line.
std::string with_length(std::string_view file) {
  if (!file.starts_with('{')) return std::string(file);
  const uint64_t length = std::min(file.find('\n'), file.size() - 1) + 1;
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)).append(file);
}

void check(const StoredTensor& tensor) {
  if (!tensor.dtype) return;
  size_t bytes = size_of(*tensor.dtype);
  for (const int64_t extent : tensor.shape) bytes *= extent;
  require(bytes == tensor.bytes.size(), "a tensor's bytes match its shape");
}

void run(Parts parts) {
  static const Folder folder;
  const std::string first = with_length(parts.next());
  const std::string second = with_length(parts.next());
  const std::string_view index = parts.next();
  folder.put(kWeightsFile, index.empty() ? first : "");
  folder.put("1", index.empty() ? "" : first);
  folder.put("2", second);
  folder.put(kWeightsIndexFile, index);
  accepts([&] {
    const Checkpoint checkpoint(folder.path());
    checkpoint.fingerprint();  // Reads every tensor.
    for (const char* name : {"a", "b", "c"}) {
      if (const StoredTensor* tensor = checkpoint.find(name)) check(*tensor);
    }
  });
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::run({data, size});
  return 0;
}
