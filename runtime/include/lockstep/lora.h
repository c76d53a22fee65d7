#pragma once

#include <lockstep/error.h>
#include <lockstep/export.h>

#include <cstdint>
#include <string>
#include <utility>

namespace lockstep {

/// Names a LoRA adapter, and may say where it is. An empty name stands for the base model.
struct LoraRequest {
  std::string name;
  std::string path;  ///< A folder that PEFT saved, or a hub name.
  /// The host's own number for it. A request with a path replaces the adapter of its name, unless
  /// that was loaded with the same path and number.
  int64_t id = 0;
  bool load_inplace = false;  ///< Reads the path again, and replaces any adapter of this name.
  /// If set, only the version with this `LoraInfo::fingerprint` will do.
  std::string fingerprint;
};

/// An adapter that is loaded.
struct LoraInfo {
  std::string name;
  std::string path;
  int64_t id = 0;
  std::string fingerprint;  ///< Of its weights and scales, and the same on any machine.
  int rank = 0;             ///< The largest of its modules'.
};

/// No adapter of that name is loaded.
class LOCKSTEP_API UnknownLoraError : public Error {
 public:
  UnknownLoraError(const std::string& message, std::string param)
      : Error(ErrorCode::invalid_argument, message, std::move(param)) {}
};

}  // namespace lockstep
