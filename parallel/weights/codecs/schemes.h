#pragma once

#include <filesystem>
#include <memory>

#include "core/fields.h"
#include "parallel/weights/weight_scheme.h"

namespace lockstep {

/// Reads the `quantization_config` of config.json or of its text model, or else the folder's
/// hf_quant_config.json. Null if there is none. What we cannot read is refused by name.
std::shared_ptr<const WeightScheme> read_weight_scheme(const std::filesystem::path& folder,
                                                       const Config& whole, const Config& text,
                                                       DType model_type);

}  // namespace lockstep
