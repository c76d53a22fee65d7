#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "parallel/transport/communicator.h"
#include "parallel/weights/weight_source.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// One version of a model's weights. Its files stay mapped, so that it can be loaded again.
class ModelWeights {
 public:
  /// Tries to load such a model from such a source, and throws if that would fail.
  using Trial = std::function<void(const ModelSpec& spec, const WeightSource& source)>;

  /// `config` is as `config.json` has it. Without a checkpoint, the weights are random.
  ModelWeights(ModelSpec config, std::shared_ptr<const Checkpoint> checkpoint, std::string place);

  /// As the tensors have overruled the config.
  const ModelSpec& spec() const { return spec_; }
  /// Of a sample of the values.
  uint64_t hash() const { return hash_; }
  /// Of all the values, if an update may have changed some and left `hash` as it was. Otherwise 0.
  /// Only rank 0 knows it.
  uint64_t revision() const { return revision_; }
  /// Null once they are discarded.
  const WeightSource* source() const { return source_.get(); }
  void discard();
  /// Throws if a file is no longer as it was. `remedy` ends the message.
  void require_intact(std::string_view remedy) const;

  // The next version. All ranks call these together, and throw the same error if it would not
  // load.
  std::unique_ptr<ModelWeights> with_folder(Communicator& host, const std::filesystem::path& folder,
                                            const std::function<ModelSpec()>& read_config,
                                            const Trial& trial) const;
  /// They may be only some of the tensors, if this version has all of their names.
  std::unique_ptr<ModelWeights> with_tensors(Communicator& host, const Checkpoint& given,
                                             const Trial& trial) const;

 private:
  std::string obstacle_to_part(const Checkpoint& given) const;
  std::shared_ptr<const Checkpoint> merge(const Checkpoint* older, const Checkpoint& given) const;
  bool knows(const std::string& name) const;
  void tell_from(const ModelWeights& older);

  ModelSpec config_;
  ModelSpec spec_;
  std::shared_ptr<const Checkpoint> checkpoint_;
  std::unique_ptr<WeightSource> source_;
  std::vector<std::string> names_;  ///< Sorted.
  uint64_t hash_ = 0;
  uint64_t revision_ = 0;
  std::string origin_;  ///< Equal for the same files, unchanged. Empty after a host's tensors.
};

}  // namespace lockstep
