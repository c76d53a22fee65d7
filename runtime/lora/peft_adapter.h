#pragma once

#include <lockstep/dtype.h>
#include <lockstep/options.h>

#include <map>
#include <string>
#include <vector>

#include "core/checkpoint/hub.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// An adapter that has been read, and that fits the model.
struct LoraWeights {
  LoraInfo info;
  std::string message;  ///< See lora_weights.h.
};

/// Reads the folders that PEFT saves, for one model. Any thread may use it.
class PeftReader {
 public:
  /// `progress` is told of downloads.
  PeftReader(const ModelSpec& spec, DType weight_type, int max_rank, const EngineOptions& options,
             ProgressSink progress);

  /// Throws, with the cause by name, for all that Lockstep would not apply as PEFT does.
  LoraWeights read(const LoraRequest& lora) const;

 private:
  struct Target {
    std::string name;
    int inputs = 0;
    int outputs = 0;
  };

  void check_name(const std::string& name) const;
  void read_folder(const std::filesystem::path& folder, LoraWeights& weights) const;

  std::map<std::string, Target> targets_;  ///< By each spelling of their names.
  DType weight_type_;
  int max_rank_;
  ModelRequest hub_;
  std::vector<std::string> model_names_;
};

}  // namespace lockstep
