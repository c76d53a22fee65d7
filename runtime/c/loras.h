#pragma once

#include <lockstep/lora.h>

#include <vector>

#include "runtime/c/boundary.h"

namespace lockstep::c {

/// Item `index` of an array. Null stands for the base model.
LoraRequest lora_request(const lockstep_lora* loras, const char* name, size_t index = 0);
/// Null for the base model.
const lockstep_lora* describe(const LoraRequest& lora, Store& store);
const lockstep_lora_info* describe(const std::vector<LoraInfo>& loras, Store& store);

}  // namespace lockstep::c
