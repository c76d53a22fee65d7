#pragma once

#include <lockstep/model_info.h>

#include <span>
#include <string_view>

#include "kvcache/cache_groups.h"
#include "runtime/models/generation_config.h"
#include "runtime/scheduling/task.h"

namespace lockstep {

class LoraRegistry;

/// What a request is checked against.
struct Admission {
  const ModelInfo& model;
  const CacheLayout& cache;
  const GenerationConfig& generation;
  GrammarCompiler& grammars;
  const Tokenizer* tokenizer = nullptr;
  LoraRegistry* loras = nullptr;  ///< Null unless adapters are enabled.
};

/// The largest `max_tokens` that `make_task` accepts after such a prompt, or 0.
int room_to_answer(size_t prompt_tokens, const Admission& admission);

/// Checks a request and fills in its defaults, or throws with the field at fault. A request that
/// passes can always finish. The task has no id yet.
Task make_task(Request& request, const Admission& admission);

/// Only as much of a task as it takes to look its prompt up in the prefix cache.
Task make_lookup(std::span<const TokenId> prompt, std::string_view salt, const Admission& admission,
                 const LoraRequest& lora = {});

/// The request that gave this task, with its seed fixed, and with no callback and nothing to
/// resume.
Request request_of(const Task& task);

}  // namespace lockstep
