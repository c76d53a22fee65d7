#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "core/checkpoint/hub_client.h"
#include "core/logger.h"

namespace lockstep {

struct Download {
  std::string name;  ///< For messages.
  std::string url;
  /// Where it goes. A file name that is a checksum is checked.
  std::filesystem::path blob;
  uint64_t size = 0;
  Logger log;
  ProgressSink progress;
};

/// Returns once the blob exists, whole and verified.
///
/// Bytes collect in a partial file whose name says who owns it. Whoever finds one waits while it
/// grows, and otherwise takes it over by renaming it, which only one taker can do. So jobs resume
/// and share each other's work with no lock to go stale. A whole blob is never replaced, since a
/// job on another host would lose the file that it has mapped.
void download(HubClient& client, const Download& file);

}  // namespace lockstep
