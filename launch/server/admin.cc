#include "launch/server/admin.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/fields.h"
#include "core/utf8_bytes.h"

namespace lockstep::admin {
namespace {

using enum Action;

/// The parameters of a query. Each is taken once, and any that is left is a mistake.
class Query {
 public:
  explicit Query(std::string_view text) {
    while (!text.empty()) {
      const std::string_view pair = text.substr(0, text.find('&'));
      text.remove_prefix(std::min(pair.size() + 1, text.size()));
      const size_t equals = std::min(pair.find('='), pair.size());
      if (pair.empty()) continue;
      left_.emplace_back(pair.substr(0, equals), pair.substr(std::min(equals + 1, pair.size())));
    }
  }

  /// Each of its values, as a place in `allowed`.
  std::vector<int> take(const std::string& name, std::initializer_list<std::string_view> allowed) {
    known_.push_back(name);
    std::vector<int> places;
    for (const auto& [given, value] : left_) {
      if (given != name) continue;
      const auto* found = std::ranges::find(allowed, utf8::lower_ascii(value));
      if (found == allowed.end()) {
        reject_field(name, "{} is {}; use one of {}", name, describe(value),
                     fmt::join(allowed, ", "));
      }
      places.push_back(static_cast<int>(found - allowed.begin()));
    }
    std::erase_if(left_, [&](const auto& pair) { return pair.first == name; });
    return places;
  }

  int choice(const std::string& name, std::initializer_list<std::string_view> allowed, int usual) {
    const std::vector<int> places = take(name, allowed);
    return places.empty() ? usual : places.back();
  }

  bool flag(const std::string& name, bool usual) {
    return choice(name, {"false", "true", "0", "1"}, usual ? 1 : 0) % 2 == 1;
  }

  void finish(std::string_view path) const {
    if (left_.empty()) return;
    reject("{} has no query parameter {}; {}{}", path, describe(left_.front().first),
           known_.empty() ? "leave it out" : "it has ", fmt::join(known_, ", "));
  }

 private:
  std::vector<std::pair<std::string, std::string>> left_;
  std::vector<std::string> known_;
};

PauseMode read_mode(Query& query, PauseMode usual) {
  return static_cast<PauseMode>(
      query.choice("mode", {"abort", "wait", "keep"}, static_cast<int>(usual)));
}

void read_query(const HttpRequest& request, Command& command) {
  Query query(request.query);
  if (command.action == pause) {
    const bool waits = query.flag("wait_for_inflight_requests", false);
    command.mode = read_mode(query, waits ? PauseMode::wait : PauseMode::abort);
    command.clear_cache = query.flag("clear_cache", true);
  } else if (command.action == sleep) {
    command.level = query.choice("level", {"0", "1", "2"}, 1);
    command.mode = read_mode(query, PauseMode::abort);
    query.flag("reset_connector", true);  // The cache in host memory always goes too.
  } else if (command.action == wake_up) {
    const std::initializer_list<std::string_view> tags = {"weights", "kv_cache", "scheduling"};
    for (const int tag : query.take("tags", tags)) command.tags.emplace_back(tags.begin()[tag]);
  } else if (command.action == reset_prefix_cache) {
    command.reset_running_requests = query.flag("reset_running_requests", false);
    query.flag("reset_external", true);
  }
  query.finish(request.path);
}

void read_body(const HttpRequest& request, Command& command) {
  const bool needs_body = command.action >= load_lora;
  if (!needs_body && request.body.find_first_not_of(" \t\r\n") == std::string::npos) return;
  const Json json = parse_request_body(request.body);
  const Fields body(json);
  if (!needs_body) {
    // A level or a mode that was ignored could end requests that the sender meant to keep.
    if (body.empty()) return;
    reject("{0} takes no body; give its settings in the query, as in {0}?NAME=VALUE", request.path);
  }
  if (command.action == update_weights) {
    command.model_path = body.required("model_path").as_text();
    if (body.flag("abort_all_requests", false))
      reject_field("abort_all_requests", "abort_all_requests is not supported; POST /pause first");
    return;
  }
  command.lora.name = body.required("lora_name").as_text();
  if (command.action == unload_lora) return;
  command.lora.path = body.required("lora_path").as_text();
  command.lora.load_inplace = body.flag("load_inplace", false);
}

Outcome answer(const Json& body, std::string version = {}) {
  return {{.body = to_text(body)}, std::move(version)};
}

Outcome lora_answer(const Command& command, const char* done, std::string version = {}) {
  return {
      {.content_type = content_type(command.action),
       .body = fmt::format("Success: LoRA adapter '{}' {} successfully.", command.lora.name, done)},
      std::move(version)};
}

}  // namespace

std::optional<Action> action_at(std::string_view path) {
  const auto* found = std::ranges::find(kPaths, path);
  if (found == kPaths.end()) return std::nullopt;
  return static_cast<Action>(found - kPaths.begin());
}

std::string_view content_type(Action action) {
  return action == load_lora || action == unload_lora ? "text/plain; charset=utf-8"
                                                      : "application/json";
}

Command parse(const HttpRequest& request) {
  Command command{.action = action_at(request.path).value()};
  read_query(request, command);
  read_body(request, command);
  return command;
}

Outcome run(Engine& engine, const Command& command) {
  switch (command.action) {
    case pause:
      engine.pause(command.mode, command.clear_cache);
      return answer({{"status", "paused"}});
    case resume:
      engine.resume();
      return answer({{"status", "resumed"}});
    case is_paused:
      return answer({{"is_paused", engine.stats().paused}});
    case sleep:
      engine.sleep(command.level, command.mode);
      return answer({{"status", "sleeping"}, {"level", command.level}});
    case wake_up:
      engine.wake_up(command.tags);
      return answer({{"status", engine.stats().sleeping ? "sleeping" : "awake"},
                     {"tags", command.tags.empty() ? Json() : Json(command.tags)}});
    case is_sleeping:
      return answer({{"is_sleeping", engine.stats().sleeping}});
    case reset_prefix_cache:
      engine.reset_prefix_cache(command.reset_running_requests);
      return answer({{"success", true}});
    case load_lora:
      return lora_answer(command, "added", engine.load_lora(command.lora).fingerprint);
    case unload_lora:
      try {
        engine.unload_lora(command.lora.name);
      } catch (const UnknownLoraError& error) {
        throw openai::Refusal(404, "model_not_found", error.what(), "lora_name");
      }
      return lora_answer(command, "removed");
    case update_weights:
      break;
  }
  engine.update_weights_from_disk(command.model_path);
  const std::string version = engine.info().stamps.front();
  return answer(
      {{"success", true}, {"message", "the new weights serve"}, {"weight_version", version}},
      version);
}

}  // namespace lockstep::admin
