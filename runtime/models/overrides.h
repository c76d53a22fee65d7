#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/fields.h"

namespace lockstep {

/// The JSON object that a flag holds. Empty text is an empty object.
Config parse_overrides(std::string_view json, const std::string& flag);

/// A folder's `config.json`, with `--hf-overrides` applied as vLLM applies them: a value replaces
/// the file's, but one for a nested config, such as `text_config`, is merged into it.
Config read_model_config(const std::filesystem::path& folder, std::string_view hf_overrides);

}  // namespace lockstep
