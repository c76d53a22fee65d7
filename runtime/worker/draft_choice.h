#pragma once

// From `--speculative-config` to what drafts.

#include <lockstep/options.h>

#include <filesystem>
#include <functional>

#include "parallel/world/mesh.h"
#include "runtime/models/draft_spec.h"
#include "runtime/scheduling/speculative_config.h"

namespace lockstep {

/// As it was given, before any default.
SpeculativeConfig given_speculation(const EngineOptions& options);

/// The options by which a draft model is found and read.
EngineOptions draft_model_options(const EngineOptions& options);

/// Runs `work`, whose errors then say that they are the draft model's.
void as_draft_model(const std::function<void()>& work);

/// From the configs alone. `folder` is a draft model's; a head needs none. Throws if it cannot
/// draft for this target.
DraftSpec choose_draft(const EngineOptions& options, const ModelSpec& target,
                       const std::filesystem::path& folder, Mesh mesh);

}  // namespace lockstep
