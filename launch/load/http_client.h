#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace lockstep::load {

struct HttpResult {
  int status = 0;
  std::string failure;  ///< Why the reply is missing or cut short, if it is.
  std::string body;     ///< The start of what did not go to `on_data`.
};

struct HttpRequest {
  std::string url;
  std::string body;  ///< JSON to post. Empty makes it a GET.
  /// Optional. Receives the body of a 200 as it arrives, and must not throw.
  std::function<void(std::string_view bytes)> on_data;
  std::function<void(HttpResult result)> on_end;
};

/// Runs many requests at once on the caller's thread, and keeps connections alive between them.
class HttpClient {
 public:
  using Seconds = std::chrono::duration<double>;

  HttpClient(const std::string& api_key, Seconds timeout);
  ~HttpClient();

  void start(HttpRequest request);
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
