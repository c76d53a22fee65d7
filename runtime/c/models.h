#pragma once

// What engines and runners share: options in, and a loaded model's description out.

#include <lockstep/chat.h>
#include <lockstep/model_info.h>
#include <lockstep/options.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/c/boundary.h"

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_tokenizer {
  std::shared_ptr<const lockstep::Tokenizer> text;
  lockstep::ChatFormat chats;
};

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_registry {
  std::shared_ptr<prometheus::Registry> registry;
};

namespace lockstep::c {

EngineOptions engine_options(const lockstep_options& given);

class LoadedModel {
 public:
  LoadedModel(const lockstep_options& options, const ModelInfo& info,
              const std::shared_ptr<const Tokenizer>& tokenizer);

  const lockstep_model_info& info() const { return info_; }
  /// With the fingerprint that an update has given it.
  const lockstep_model_info& info(const ModelInfo& latest) const;
  /// Throws if there is none.
  const lockstep_tokenizer& tokenizer() const;

 private:
  Store store_;
  lockstep_model_info info_;
  std::optional<lockstep_tokenizer> tokenizer_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, lockstep_model_info> updated_;
};

}  // namespace lockstep::c
