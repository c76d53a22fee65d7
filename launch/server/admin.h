#pragma once

#include <lockstep/engine.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/server/http.h"

// The routes that change what a server serves. Only the admin key opens them.
namespace lockstep::admin {

enum class Action {
  pause,
  resume,
  is_paused,
  sleep,
  wake_up,
  is_sleeping,
  reset_prefix_cache,
  load_lora,
  unload_lora,
  update_weights,
};

/// In the order of `Action`.
inline constexpr auto kPaths = std::to_array<std::string_view>(
    {"/pause", "/resume", "/is_paused", "/sleep", "/wake_up", "/is_sleeping", "/reset_prefix_cache",
     "/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"});

/// Nothing for any other route.
std::optional<Action> action_at(std::string_view path);
/// Whether it changes nothing, and so is a GET.
inline bool only_asks(Action action) {
  return action == Action::is_paused || action == Action::is_sleeping;
}

/// A request to one of those routes, checked as far as that needs no engine.
struct Command {
  Action action = Action::pause;
  PauseMode mode = PauseMode::abort;
  bool clear_cache = true;
  int level = 1;
  std::vector<std::string> tags;
  bool reset_running_requests = false;
  LoraRequest lora;
  std::string model_path;
};

/// Throws a 400. A query that passes has only letters, digits and `_=&`.
Command parse(const HttpRequest& request);

struct Outcome {
  HttpReply reply;
  std::string version;  ///< Of the weights or the adapter that it loaded. It is equal on any host.
};

/// Blocks until the engine has done it.
Outcome run(Engine& engine, const Command& command);

/// Of a 200.
std::string_view content_type(Action action);

}  // namespace lockstep::admin
