#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "launch/openai/reply.h"

// What the HTTP server and the services behind it say to each other.
namespace lockstep {

inline constexpr size_t kMaxBodyBytes = size_t{16} << 20;

struct HttpRequest {
  std::string method;  ///< A HEAD request comes as GET, and the server drops the reply's body.
  std::string path;    ///< Without the query.
  std::string authorization;
  std::string api_key;  ///< `X-Api-Key`.
  std::string_view scheme = "http";
  std::string host;
  std::string origin;
  std::string preflight_headers;  ///< `Access-Control-Request-Headers`.
  std::string id;                 ///< The client's `X-Request-Id`, or a new one.
  std::string body;
  bool over_connection_limit = false;  ///< The connection will close after this request.
  std::stop_token client_gone;
  std::string query;  ///< As it was sent, without the `?`.
};

/// A reply, or a part of one. Of the parts after the first, only `body` and `more` count.
struct HttpReply {
  int status = 200;
  std::string_view content_type = "application/json";
  std::string headers;  ///< Further lines, each with its CRLF.
  std::string body;
  bool more = false;
  std::string reason;  ///< Of an error, for the log.
};

inline constexpr std::string_view kMetricsType = "text/plain; version=0.0.4; charset=utf-8";

/// The first part of a stream. The second header keeps nginx from holding events back.
inline HttpReply event_stream_head() {
  return {.content_type = "text/event-stream; charset=utf-8",
          .headers = "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
          .more = true};
}

/// With the headers that its status calls for.
HttpReply http_reply(openai::Reply reply);
/// The same, for an error in the form of the API that the path belongs to, or else OpenAI's.
HttpReply http_error(const std::exception& error, std::string_view path = {});

/// How long some work may take, which decides the threads that do it.
enum class Pace {
  quick,  ///< The thread of the sockets.
  slow,   ///< In step with the size of a request or reply.
  bulk,   ///< The same, for a large one. These take turns on a few threads of their own.
  waits,  ///< It may wait long, as for other compiles or for the engine, so each has a thread to
          ///< itself.
};

/// For reading or writing so many bytes.
inline Pace pace_for(uint64_t bytes) { return bytes > uint64_t{1} << 20 ? Pace::bulk : Pace::slow; }

/// Counts itself while it lives.
class Tally {
 public:
  explicit Tally(std::atomic<int>& count) : count_(count) { ++count_; }
  ~Tally() { --count_; }
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;

 private:
  std::atomic<int>& count_;
};

/// The making of one reply. The server destroys it once the reply is sent or the client has gone,
/// and never uses it from two threads at once.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Whether `advance` has something to do. If not, the server waits to be woken.
  virtual bool ready() const { return true; }
  /// Of the next `advance`.
  virtual Pace pace() const = 0;
  /// Gives the next part of the reply, if there is one yet.
  virtual std::optional<HttpReply> advance() = 0;

  std::optional<Tally> tally;  ///< For a service that counts its exchanges.
};

/// Runs on the thread of the sockets, so it must not block.
class HttpService {
 public:
  virtual ~HttpService() = default;

  /// Sees a request before its body is read. If it gives a reply, that is the end of it.
  virtual std::optional<HttpReply> screen(const HttpRequest& request) = 0;
  /// Header lines for whichever reply the request gets.
  virtual std::string common_headers(const HttpRequest& /*request*/) const { return {}; }
  /// Takes a request that passed `screen`. Any thread may call `wake`, while the exchange lives.
  /// A `Refusal` that this throws is the reply, and ends the connection.
  virtual std::unique_ptr<Exchange> open(HttpRequest request, std::function<void()> wake) = 0;
};

}  // namespace lockstep
