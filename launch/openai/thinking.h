#pragma once

#include <nlohmann/json.hpp>

#include "core/json.h"

namespace lockstep::openai {

/// Sets the switch among a chat template's variables, under both of its names, unless either is
/// set.
inline void switch_thinking(Json& variables, bool on) {
  const auto is_set = [&](const char* name) {
    return variables.contains(name) && !variables[name].is_null();
  };
  if (is_set("enable_thinking") || is_set("thinking")) return;
  variables["enable_thinking"] = on;
  variables["thinking"] = on;
}

}  // namespace lockstep::openai
