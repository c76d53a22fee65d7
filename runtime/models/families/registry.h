#pragma once

#include <filesystem>

#include "runtime/models/model_spec.h"

namespace lockstep {

/// Reads `config.json`. A setting that changes the arithmetic and that we lack is refused by name.
/// `max_model_len` is the user's, or 0.
ModelSpec read_model_spec(const std::filesystem::path& folder, int max_model_len);

}  // namespace lockstep
