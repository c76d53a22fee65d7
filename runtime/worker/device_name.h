#pragma once

#include <string_view>
#include <vector>

namespace lockstep {

/// What `--device` asks for.
struct DeviceName {
  enum class Kind { any, cpu, cuda };

  Kind kind = Kind::any;
  std::vector<int> gpus;  ///< Empty for all that the process can see.
};

/// Reads "auto", "cpu", "cuda" or "cuda:2,3", and rejects anything else.
DeviceName parse_device(std::string_view text);

}  // namespace lockstep
