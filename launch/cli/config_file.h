#pragma once

#include <string>
#include <vector>

namespace lockstep::cli {

/// One key of a `--config` file.
struct ConfigEntry {
  std::string key;
  /// One for a scalar, and none for a null. A mapping is given as JSON.
  std::vector<std::string> values;
};

/// Reads a YAML mapping of flags to their values. Throws with the file's name and the line.
std::vector<ConfigEntry> read_config_file(const std::string& file);

}  // namespace lockstep::cli
