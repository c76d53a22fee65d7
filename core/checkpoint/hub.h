#pragma once

#include <lockstep/log.h>

#include <filesystem>
#include <string>

#include "core/logger.h"

namespace lockstep {

struct ModelRequest {
  std::string model;     ///< A folder, or a hub name such as `org/name`.
  std::string revision;  ///< Empty means `main`.
  bool weights = true;   ///< Which files are needed besides the configs.
  bool tokenizer = true;
  Logger log;
  ProgressSink progress;
};

/// The folder that holds the model, after fetching what a hub name still lacks into the cache.
std::filesystem::path find_model(const ModelRequest& request);

/// Whether the folder that another host found for this request will do here too. A host with a
/// cache of its own may have only part of the model at that path.
bool holds_model(const std::filesystem::path& folder, const ModelRequest& request);

}  // namespace lockstep
