#pragma once

#include <string>

#include "launch/openai/call.h"
#include "launch/server/http.h"

// A replica's side of relay_wire.h.
namespace lockstep::relay {

std::string identity_of(const openai::Model& model);

/// Turns a front's order into the client's request, and gives the options the dialect that answers
/// it in frames. Throws a 400 if it is not an order.
void accept_order(HttpRequest& request, openai::CallOptions& options);

}  // namespace lockstep::relay
