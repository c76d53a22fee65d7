#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/checkpoint/tensor_filter.h"

namespace lockstep {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";
/// Where ModelOpt says how the weights are quantised, if config.json does not.
inline constexpr const char* kQuantizationFile = "hf_quant_config.json";
inline constexpr std::array kPickleFiles = {"pytorch_model.bin", "pytorch_model.bin.index.json"};

/// Whether `name`, joined to a folder, stays inside it.
bool stays_inside(std::string_view name);

/// The tensors that an index promises, by shard, less those that are `unread` and the shards that
/// have no others. No shard lies outside the index's folder.
std::map<std::string, std::vector<std::string>> read_weights_index(
    const std::filesystem::path& index, const TensorFilter& unread);

/// Refuses `model`, a folder or hub name, with the command that converts it.
[[noreturn]] void reject_pickled_weights(const std::string& model);

}  // namespace lockstep
