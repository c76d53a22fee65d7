#pragma once

#include <lockstep/options.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "runtime/worker/device.h"
#include "runtime/worker/model_runner.h"

namespace lockstep {

class LoraStore;

/// One rank: it opens its device, loads its share of the model, and sizes its cache.
class Worker {
 public:
  using FolderReader = std::function<void(const std::filesystem::path& folder)>;

  /// All ranks load together, and if one fails all throw the same error. Rank 0 runs `read_more`
  /// on the model's folder before the weights are loaded.
  Worker(const EngineOptions& options, const Links& links, CacheGroups groups,
         const FolderReader& read_more = {});

  const Links& links() const { return links_; }
  const ModelSpec& spec() const { return spec_; }
  const Settings& settings() const { return settings_; }
  Backend& backend() const { return device_->context().backend; }
  ModelRunner& runner() const { return *runner_; }
  /// Null unless adapters are enabled.
  LoraStore* loras() const { return loras_.get(); }
  uint64_t weights_hash() const { return weights_hash_; }
  int num_blocks() const { return num_blocks_; }
  /// How many evicted blocks of the pool each rank keeps in host memory.
  int host_blocks() const { return host_blocks_; }
  /// The size of each rank's pool.
  std::span<const uint64_t> cache_bytes() const { return cache_bytes_; }

  /// Summed over the ranks, which all call it.
  DeviceLimits measure_limits() const;

  /// See `Device::busy`.
  Vitals::Stage busy() const { return device_->busy(); }
  /// Tells all ranks that this one has failed, and returns the message that they get.
  std::string abort(const std::exception& error) const;

 private:
  void load(const EngineOptions& options, CacheGroups groups, const FolderReader& read_more);
  void make_pool(const EngineOptions& options);
  void record_graphs(const Logger& log);

  const Links& links_;
  ModelSpec spec_;
  Settings settings_;
  uint64_t weights_hash_ = 0;
  int num_blocks_ = 0;
  int host_blocks_ = 0;
  std::vector<uint64_t> cache_bytes_;
  std::optional<Device> device_;
  std::shared_ptr<LoraStore> loras_;
  std::unique_ptr<ModelRunner> runner_;
};

}  // namespace lockstep
