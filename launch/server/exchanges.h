#pragma once

#include <lockstep/engine.h>

#include <functional>
#include <memory>

#include "core/logger.h"
#include "launch/openai/call.h"
#include "launch/server/http.h"

namespace lockstep {

class KvTransfer;

/// An exchange whose whole reply is what `make` returns or throws.
std::unique_ptr<Exchange> simple_exchange(Pace pace, std::function<HttpReply()> make);

/// An exchange for a request for an answer. It logs one line, however it ends. `transfer` may be
/// null.
std::unique_ptr<Exchange> call_exchange(Engine& engine, const openai::Model& model,
                                        HttpRequest request, openai::CallOptions options,
                                        const Logger& log, KvTransfer* transfer);

HttpReply metrics_reply(const Engine& engine);
HttpReply dashboard_reply();

}  // namespace lockstep
