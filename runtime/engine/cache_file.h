#pragma once

// The file that an export gives, as docs/moving-caches.md describes it.

#include <lockstep/dtype.h>

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/fields.h"
#include "runtime/worker/cache_transfer.h"

namespace lockstep {

/// What stands for a task's salt, which is a secret, and has its adapter in it.
std::string digest_salt(std::string_view salt);

/// All that decides a file's shape.
struct CacheContents {
  std::string fingerprint;
  std::string salt;  ///< Its digest.
  std::vector<TokenId> tokens;
  std::span<const CacheNeed> caches;  ///< The whole model's.
  DType type = DType::float16;
  /// How many of the last positions it has of a cache.
  std::function<int(int cache)> positions;
};

struct CacheFileLayout {
  std::string head;  ///< All that comes before the caches.
  std::vector<CacheTensor> tensors;
  size_t size = 0;
};

CacheFileLayout lay_out_file(const CacheContents& contents);
/// Writes the checksum of a file that is otherwise complete.
void seal_file(std::string& file);

/// A file that is whole and of this version, though perhaps of another model.
class CacheFile {
 public:
  /// Throws for any other. The bytes outlive this.
  explicit CacheFile(std::string_view bytes);

  const std::string& fingerprint() const { return fingerprint_; }
  const std::string& salt() const { return salt_; }
  const std::vector<TokenId>& tokens() const { return tokens_; }
  /// Throws unless its tensors are those of such a model.
  std::vector<CacheTensor> tensors(std::span<const CacheNeed> caches, DType type) const;

 private:
  std::string_view bytes_;
  Fields header_;
  std::string fingerprint_;
  std::string salt_;
  std::vector<TokenId> tokens_;
};

}  // namespace lockstep
