#include "launch/server/http.h"

#include "launch/dialects/routes.h"

namespace lockstep {

HttpReply http_reply(openai::Reply reply) {
  HttpReply result{.status = reply.status, .body = std::move(reply.body), .reason = reply.reason};
  if (reply.status == 429 || reply.status == 503) result.headers = "Retry-After: 1\r\n";
  if (reply.status == 401) result.headers = "WWW-Authenticate: Bearer\r\n";
  return result;
}

HttpReply http_error(const std::exception& error, std::string_view path) {
  return http_reply(dialects::error_reply(path, error));
}

}  // namespace lockstep
