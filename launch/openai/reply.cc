#include "launch/openai/reply.h"

#include <lockstep/engine.h>

#include <new>
#include <nlohmann/json.hpp>

#include "core/json.h"

namespace lockstep::openai {
namespace {

struct Kind {
  int status;
  std::string code;
};

Kind kind_of(const Error* error) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(error)) {
    return {refusal->status(), refusal->kind()};
  }
  if (dynamic_cast<const ContextLengthError*>(error)) return {400, "context_length_exceeded"};
  switch (error ? error->code() : ErrorCode::failed) {
    case ErrorCode::invalid_argument:
      return {400, "invalid_request"};
    case ErrorCode::overloaded:
      return {429, "queue_full"};
    case ErrorCode::unavailable:
      return {503, "unavailable"};
    default:
      return {500, "internal_error"};
  }
}

const char* type_of(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

Reply error_reply(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error)) {
    return error_reply(Refusal(503, "out_of_memory",
                               "the server ran out of memory for this request; try again, or ask "
                               "for less"));
  }
  const auto* ours = dynamic_cast<const Error*>(&error);
  const std::string param = ours ? ours->param() : "";
  const Kind kind = kind_of(ours);
  Json reply;
  Json& details = reply["error"];
  details["message"] = error.what();
  details["type"] = type_of(kind.status);
  details["param"] = param.empty() ? Json() : Json(param);
  details["code"] = kind.code;
  return {kind.status, to_text(reply), kind.code + (param.empty() ? "" : " in " + param)};
}

}  // namespace lockstep::openai
