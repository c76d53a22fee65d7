#pragma once

#include <filesystem>
#include <string_view>

#include "core/checkpoint/tensor_filter.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// Reads `config.json`. A setting that changes the arithmetic and that we lack is refused by name.
/// `max_model_len` is the user's, or 0.
ModelSpec read_model_spec(const std::filesystem::path& folder, int max_model_len,
                          std::string_view hf_overrides = {});

/// Whether a tensor is of a vision or audio tower, or of a draft head that has a name of its own.
bool is_outside_text_model(std::string_view tensor);

/// What a checkpoint may hold that the text model does not use: vision and audio towers, draft
/// heads unless one is the model's `draft`, and keys and values of layers that read another's.
TensorFilter unread_tensors(const ModelSpec& spec);
TensorFilter unread_tensors(const ModelSpec& spec, bool reads_head);
/// The same from a folder's `config.json`. If that cannot be run, nothing is picked.
TensorFilter unread_tensors_in(const std::filesystem::path& folder, bool reads_head);

}  // namespace lockstep
