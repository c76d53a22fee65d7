#pragma once

// What the fuzz targets share. An input may be refused with `Error`; any other exception, and any
// broken promise, ends the program, which libFuzzer reports.

#include <lockstep/error.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/descriptor.h"

namespace lockstep::fuzz {

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// Runs `action`, and says whether it took its input.
template <typename Action>
bool accepts(const Action& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    require(error.code() == ErrorCode::invalid_argument, error.what());
    return false;
  }
}

/// An input as several texts, with a line of `====` between each and the next.
class Parts {
 public:
  Parts(const uint8_t* data, size_t size) : rest_(reinterpret_cast<const char*>(data), size) {}

  /// Empty once there are no more.
  std::string_view next() {
    constexpr std::string_view kRule = "\n====\n";
    const std::string_view part = rest_.substr(0, rest_.find(kRule));
    rest_.remove_prefix(std::min(rest_.size(), part.size() + kRule.size()));
    return part;
  }

 private:
  std::string_view rest_;
};

/// A model folder that lasts as long as this does.
class Folder {
 public:
  Folder() {
    std::string name = std::filesystem::temp_directory_path() / "lockstep-fuzz-XXXXXX";
    require(::mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
    path_ = name;
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  /// Empty contents take the file away.
  void put(const char* name, std::string_view contents) const {
    std::filesystem::remove(path_ / name);
    if (!contents.empty()) Descriptor(path_ / name, O_WRONLY | O_CREAT).write(contents);
  }

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep::fuzz
