#pragma once

#include <lockstep/options.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "runtime/worker/device.h"
#include "runtime/worker/worker.h"

namespace lockstep {

/// One rank with its share of the model loaded.
class Rank {
 public:
  using FolderReader = std::function<void(const std::filesystem::path& folder)>;

  /// All ranks load together, and if one fails all throw the same error. Rank 0 runs `read_more`
  /// on the model's folder before the weights are loaded.
  Rank(const EngineOptions& options, const Links& links, const FolderReader& read_more = {});

  const Links& links() const { return links_; }
  const ModelSpec& spec() const { return spec_; }
  const Settings& settings() const { return settings_; }
  Backend& backend() const { return device_->context().backend; }
  Worker& worker() { return *worker_; }
  /// Of the config and the weights. Stored batches depend on it: see `stamps_of`.
  const std::string& fingerprint() const { return fingerprint_; }
  /// The size of each rank's pool.
  std::span<const uint64_t> cache_bytes() const { return cache_bytes_; }

  /// See `Device::busy`.
  Vitals::Stage busy() const { return device_->busy(); }
  /// Tells all ranks that this one has failed, and returns the message that they get.
  std::string abort(const std::exception& error) const;

 private:
  void load(const EngineOptions& options, const FolderReader& read_more);
  void make_pool(const EngineOptions& options);
  void record_graphs(const Logger& log);

  const Links& links_;
  ModelSpec spec_;
  Settings settings_;
  std::string fingerprint_;
  std::vector<uint64_t> cache_bytes_;
  std::optional<Device> device_;
  std::optional<Worker> worker_;
};

}  // namespace lockstep
