#pragma once

#include <lockstep/error.h>

#include <exception>
#include <string>
#include <utility>

namespace lockstep::openai {

/// An HTTP status and its JSON body.
struct Reply {
  int status = 200;
  std::string body;
  std::string reason;  ///< For the log: an error's code and field, and none of the client's text.
};

/// A refusal with a status and a `code` of its own, which no `ErrorCode` stands for.
class Refusal : public Error {
 public:
  Refusal(int status, std::string kind, const std::string& message, std::string param = {})
      : Error(ErrorCode::invalid_argument, message, std::move(param)),
        status_(status),
        kind_(std::move(kind)) {}

  int status() const noexcept { return status_; }
  const std::string& kind() const noexcept { return kind_; }

 private:
  int status_;
  std::string kind_;
};

/// `{"error": {"message", "type", "param", "code"}}`. The status is below 500 if the request is at
/// fault, or if the queue is full (429).
Reply error_reply(const std::exception& error);

}  // namespace lockstep::openai
