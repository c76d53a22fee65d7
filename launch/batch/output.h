#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "core/descriptor.h"
#include "core/logger.h"
#include "launch/batch/record.h"

namespace lockstep::batch {

/// The file of results, which is also all the state that a batch needs in order to resume. It only
/// grows by whole lines, loses its tail, or is replaced by a rename, so a kill cannot spoil it.
class BatchOutput {
 public:
  /// Changes nothing that exists, and throws if the file holds anything but our results.
  BatchOutput(const std::filesystem::path& path, Logger log);
  /// Removes a file that was made for a batch that never started.
  ~BatchOutput();
  BatchOutput(const BatchOutput&) = delete;
  BatchOutput& operator=(const BatchOutput&) = delete;

  // What the file held when it was opened.
  size_t answers() const { return answers_; }
  const std::set<Digest>& refusals() const { return refusals_; }

  /// Keeps the results that stand, and takes their requests out of `unfinished`. Answers that no
  /// longer stand move to a file of their own. No refusal stands for a request in `lifted`.
  void resume(const Recorder& recorder, const std::set<Digest>& lifted, Unfinished& unfinished);

  void append(std::string_view line);
  /// Waits for the disk.
  void finish() const;

 private:
  enum class Fate : char { keep, set_aside, drop };

  /// Throws unless the file is ours.
  void survey();
  /// What stops two jobs where the file system has no locks.
  void check_is_undisturbed() const;
  void end_last_line();
  void copy_lines(const std::vector<Fate>& fates, Fate wanted, const Descriptor& to) const;
  void set_aside(const std::vector<Fate>& fates) const;
  void rewrite(const std::vector<Fate>& fates);

  std::filesystem::path path_;
  Logger log_;
  std::unique_ptr<Descriptor> file_;  ///< Null for stdout.
  bool regular_ = false;              ///< A pipe or a device is only written to.
  bool unused_ = false;
  uint64_t size_ = 0;  ///< As we left it.
  size_t answers_ = 0;
  std::set<Digest> refusals_;
};

}  // namespace lockstep::batch
