#pragma once

#include <filesystem>
#include <string>

#include "runtime/trials/survey.h"

namespace lockstep::trials {

/// The findings of earlier starts, in a file for each problem.
class VerdictCache {
 public:
  /// `setting` is all else that a finding depends on.
  explicit VerdictCache(std::string setting);

  /// Empty if the user has no home.
  const std::filesystem::path& folder() const { return folder_; }
  /// Solves the task, unless its file is missing, damaged or another's.
  void read(Task& task) const;
  /// Returns false if the file cannot be written.
  bool write(const Task& task) const;

 private:
  std::string key_of(const Task& task) const;

  std::string setting_;
  std::filesystem::path folder_;
};

/// Of a file's content, as text.
std::string hash_file(const std::filesystem::path& path);

}  // namespace lockstep::trials
