#pragma once

// The engine's structs, from and to dictionaries whose keys are their fields' names.

#include <lockstep/chat.h>
#include <lockstep/options.h>
#include <lockstep/request.h>
#include <nanobind/nanobind.h>

#include <span>

#include "runtime/python/arguments.h"

namespace lockstep::python {

EngineOptions read_options(const Arguments& given);
SamplingParams read_sampling(const Arguments& given);
LoraRequest read_lora(const Arguments& given);
ChatRequest read_chat(const Arguments& given);
std::vector<float> read_embeddings(Arguments& given, int hidden_size);

nanobind::str to_str(std::string_view text);
nanobind::list to_list(std::span<const TokenId> tokens);
nanobind::dict to_dict(const SamplingParams& sampling);
/// With the choice's parser, the text is also given taken apart.
nanobind::dict to_dict(const Output& output, ChatParser* parser);

}  // namespace lockstep::python
