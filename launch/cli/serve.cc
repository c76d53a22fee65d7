#include "launch/server/serve.h"

#include <cstdlib>
#include <optional>

#include "core/fail.h"
#include "launch/cli/commands.h"
#include "launch/server/stop_signals.h"

namespace lockstep::cli {

void serve(Session& session, const EngineOptions& engine, ServeOptions options) {
  if (options.api_keys.empty()) {
    for (const char* name : {"LOCKSTEP_API_KEY", "VLLM_API_KEY"}) {
      if (const char* key = std::getenv(name); key && *key) options.api_keys.emplace_back(key);
    }
  }
  for (const std::string& key : options.api_keys) {
    if (key.empty()) reject("--api-key is empty; give a key, or leave the flag out");
  }
  session.console().stamp_times();
  if (!session.leads()) ignore_stop_signals();
  std::optional<Server> server;
  session.run(engine, {.prepare = [&] { server.emplace(engine.model, options, session.log()); },
                       .work = [&](Engine& loaded) { server->run(loaded); },
                       .bounded_queue = true});
}

}  // namespace lockstep::cli
