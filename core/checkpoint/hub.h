#pragma once

#include <lockstep/log.h>

#include <filesystem>
#include <functional>
#include <string>

#include "core/checkpoint/tensor_filter.h"
#include "core/logger.h"

namespace lockstep {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

struct ModelRequest {
  std::string model;     ///< A folder, or a hub name such as `org/name`.
  std::string revision;  ///< Empty means `main`.
  bool weights = true;   ///< Which files are needed besides the configs.
  bool tokenizer = true;
  Logger log;
  ProgressSink progress;
  /// Sees a hub model's folder once it has its configs, and throws to fetch no more of it.
  std::function<void(const std::filesystem::path&)> vet;
  /// Given such a folder, the tensors that need not be fetched.
  std::function<TensorFilter(const std::filesystem::path&)> unread;
  std::filesystem::path cache;  ///< Empty leaves it to the environment.
  bool config = true;           ///< False for a tokenizer, which may be published with no model.
  bool adapter = false;         ///< It is a LoRA adapter, whose two files are all that is needed.
};

/// The folder that holds the model, after fetching what a hub name still lacks into the cache.
std::filesystem::path find_model(const ModelRequest& request);

/// The same commit as another rank has `found` for this request. A host with a cache of its own may
/// have none of the model at that path, or only a part.
std::filesystem::path find_same_model(const std::filesystem::path& found, ModelRequest request);

}  // namespace lockstep
