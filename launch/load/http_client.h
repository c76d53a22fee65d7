#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::load {

struct HttpResult {
  int status = 0;
  std::string failure;  ///< Why the reply is missing or cut short, if it is.
  std::string body;     ///< The start of what did not go to `on_data`.
  bool sent = false;    ///< Whether the server may have seen the request.
  bool timed_out = false;
};

struct HttpRequest {
  std::string url;
  std::string body;  ///< JSON to post. Empty makes it a GET.
  /// Optional. Receives the body of a 200 as it arrives, and must not throw.
  std::function<void(std::string_view bytes)> on_data;
  std::function<void(HttpResult result)> on_end;
  std::function<void()> on_accepted;  ///< Optional. Runs once a 200's headers have come.
  std::string id;                     ///< Optional. Sent as `X-Request-Id`.
  std::optional<std::chrono::duration<double>> timeout;  ///< In place of the client's.
};

/// Runs many requests at once on the caller's thread, and keeps connections alive between them.
class HttpClient {
 public:
  using Seconds = std::chrono::duration<double>;

  using Ticket = uint64_t;  ///< Names a request, and is never 0.

  enum class Proxy { from_environment, none };

  /// A `timeout` of 0 is none.
  HttpClient(const std::string& api_key, Seconds timeout, Proxy proxy = Proxy::from_environment);
  ~HttpClient();

  Ticket start(HttpRequest request);
  /// These do nothing to a request that has ended. Of the callbacks, only `on_end` may call them.
  void cancel(Ticket ticket);
  void set_paused(Ticket ticket, bool paused);
  /// Ends the wait of `poll`. Any thread may call it.
  void wake() const;
  int active() const;
  /// Waits for the network, for at most `timeout`, and calls back with what came.
  void poll(Seconds timeout);
  /// Runs one request, and any others that are active, to the end.
  HttpResult fetch(HttpRequest request);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::load
