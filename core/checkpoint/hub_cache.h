#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

/// The environment's settings, as `huggingface_hub` reads them.
struct HubSettings {
  std::filesystem::path cache;
  std::string endpoint;  ///< With no slash at the end.
  std::string token;
  std::string ca_file;
  std::string ca_folder;
  bool anonymous = false;  ///< The user forbids sending a token.
  bool offline = false;
  /// How long a question to the hub may delay a model that is already in the cache.
  long check_seconds = 2;

  static HubSettings from_environment();
};

bool is_hex(std::string_view text, size_t digits);
inline bool is_commit(std::string_view revision) { return is_hex(revision, 40); }
/// A large file's ETag is its SHA-256, and a small one's is its Git object id. A mirror may use
/// any other.
inline bool is_checksum(std::string_view etag) { return is_hex(etag, 40) || is_hex(etag, 64); }

/// One model's part of the cache that `huggingface_hub` also uses. Each change is an atomic rename,
/// so jobs share it without locks.
class HubCache {
 public:
  HubCache(const std::filesystem::path& cache, std::string_view model);

  std::filesystem::path blob(const std::string& commit, const std::string& file,
                             const std::string& etag) const;
  std::filesystem::path snapshot(const std::string& commit) const {
    return root_ / "snapshots" / commit;
  }

  /// The commit that `revision` stood for when it was last fetched.
  std::optional<std::string> commit_of(const std::string& revision) const;
  void set_commit(const std::string& revision, const std::string& commit) const;

  /// Makes a blob appear in a snapshot.
  void link(const std::string& commit, const std::string& file,
            const std::filesystem::path& blob) const;

  /// Whether the hub has this file in that commit, if it has ever said.
  std::optional<bool> is_offered(const std::string& commit, const std::string& file) const;
  void note_offered(const std::string& commit, const std::string& file, bool offered) const;

 private:
  std::filesystem::path root_;
};

/// A part of a file name that no other thread, process or machine picks.
std::string unique_name();

}  // namespace lockstep
