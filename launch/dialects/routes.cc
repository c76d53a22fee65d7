#include "launch/dialects/routes.h"

#include "launch/dialects/messages.h"
#include "launch/dialects/responses.h"

namespace lockstep::dialects {

std::optional<openai::Dialect> dialect_at(std::string_view path, Shelf shelf) {
  if (path == "/v1/completions") return openai::dialect_of(openai::Route::completions);
  if (path == "/v1/chat/completions") return openai::dialect_of(openai::Route::chat);
  if (path == "/v1/responses") return responses_dialect(shelf);
  if (path == "/v1/messages") return messages_dialect();
  return std::nullopt;
}

bool is_anthropics(std::string_view path) {
  return path == "/v1/messages" || path.starts_with("/v1/messages/");
}

openai::Reply error_reply(std::string_view path, const std::exception& error) {
  return is_anthropics(path) ? messages_error(error) : openai::error_reply(error);
}

}  // namespace lockstep::dialects
