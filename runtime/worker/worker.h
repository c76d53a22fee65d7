#pragma once

#include <lockstep/options.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "runtime/worker/device.h"
#include "runtime/worker/model_runner.h"
#include "runtime/worker/model_weights.h"

namespace lockstep {

class LoraStore;

class TensorFile;

/// One rank: it opens its device, loads its share of the model, and sizes its cache.
class Worker {
 public:
  using FolderReader = std::function<void(const std::filesystem::path& folder)>;
  struct AwakeParts {
    bool weights = true;
    bool cache = true;
  };

  /// All ranks load together, and if one fails all throw the same error. Rank 0 runs `read_more`
  /// on the model's folder before the weights are loaded.
  Worker(const EngineOptions& options, const Links& links, CacheGroups groups,
         const FolderReader& read_more = {});

  const Links& links() const { return links_; }
  const ModelSpec& spec() const { return spec_; }
  const Settings& settings() const { return settings_; }
  Backend& backend() const { return device_->context().backend; }
  /// There is one only while the weights are loaded.
  ModelRunner& runner() const { return *runner_; }
  /// Whether it has its weights and its cache, and so can run a step.
  bool is_awake() const { return has_pool_; }
  int steps_in_flight() const { return runner_ ? runner_->in_flight() : 0; }
  RankFigures figures() const { return runner_ ? runner_->figures() : retired_figures_; }
  /// Until the next update. `spec` stays as it was at the start.
  const ModelWeights& weights() const { return *weights_; }
  AwakeParts awake_parts() const { return awake_; }
  /// Null unless adapters are enabled.
  LoraStore* loras() const { return loras_.get(); }
  int num_blocks() const { return num_blocks_; }
  /// How many evicted blocks of the pool each rank keeps in host memory.
  int host_blocks() const { return host_blocks_; }
  /// The size of each rank's pool.
  std::span<const uint64_t> cache_bytes() const { return cache_bytes_; }

  /// Summed over the ranks, which all call it.
  DeviceLimits measure_limits() const;

  // All ranks make these calls together, with no step in flight. They fail with an `AgreedError`.
  /// These check an update and set it aside, and change nothing else. Only rank 0 has `tensors`.
  void stage_folder(const std::filesystem::path& folder);
  void stage_tensors(const TensorFile* tensors);
  /// Replaces the weights with those, and empties the cache. If it fails, there are none.
  void commit_update();
  void require_intact_weights() const;
  void sleep(bool keeps_weights);
  /// If it fails, they stay asleep.
  void wake_up(AwakeParts parts);

  /// See `Device::busy`.
  Vitals::Stage busy() const { return device_->busy(); }
  /// Tells all ranks that this one has failed, and returns the message that they get.
  std::string abort(const std::exception& error) const;

 private:
  void load(const EngineOptions& options, CacheGroups groups, const FolderReader& read_more);
  void make_pool(const EngineOptions& options);
  void record_graphs(const Logger& log);
  // All device memory comes with these two, and goes with the third.
  void make_runner();
  void fill_pool();
  void drop_runner();
  void load_awake_parts();
  ModelWeights::Trial trial() const;

  const Links& links_;
  ModelSpec spec_;
  Settings settings_;
  Logger log_;
  std::function<ModelSpec(const std::filesystem::path& folder)> read_config_;
  std::unique_ptr<ModelWeights> weights_;
  std::unique_ptr<ModelWeights> staged_;
  AwakeParts awake_;
  bool has_pool_ = false;
  RankFigures retired_figures_;
  int num_blocks_ = 0;
  int host_blocks_ = 0;
  std::vector<uint64_t> cache_bytes_;
  std::optional<Device> device_;
  std::shared_ptr<LoraStore> loras_;
  std::unique_ptr<ModelRunner> runner_;
};

}  // namespace lockstep
