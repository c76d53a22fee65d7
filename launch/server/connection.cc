#include "launch/server/connection.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <functional>
#include <vector>

#include "launch/openai/call.h"
#include "launch/openai/reply.h"
#include "launch/server/relay_wire.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr size_t kMaxHeaderBytes = size_t{32} << 10;
/// A front sends a client's body, and much else with it.
constexpr size_t kMaxOrderBytes =
    2 * kMaxBodyBytes + relay::kMaxJournalBytes + relay::kMaxRecalledBytes;
constexpr size_t kSlowestBytesPerSecond = 8192;
constexpr size_t kMaxIdLength = 256;
constexpr size_t kHeaderReadBytes = 4096;
constexpr size_t kBodyReadBytes = 65536;
constexpr std::chrono::milliseconds kBriefWait{2000};
constexpr auto kNoThrow = asio::as_tuple(asio::use_awaitable);

/// Ends a connection whose client has closed it, or has been silent for too long.
struct ClientGone : std::exception {};

[[noreturn]] void refuse(const error_code& error) {
  if (error == http::error::header_limit) {
    throw openai::Refusal(431, "headers_too_large",
                          fmt::format("the headers exceed {} bytes", kMaxHeaderBytes));
  }
  if (error == http::error::body_limit) {
    throw openai::Refusal(
        413, "body_too_large",
        fmt::format("the body exceeds {} bytes; split the request", kMaxBodyBytes));
  }
  throw openai::Refusal(400, "invalid_http", "the request is not valid HTTP: " + error.message());
}

std::string path_of(const Parser& parser) {
  const std::string_view target = parser.get().target();
  return std::string(target.substr(0, target.find('?')));
}

/// An id goes into the log and a header, so one that is not plain text is replaced.
std::string choose_id(std::string_view given) {
  const bool plain = std::ranges::all_of(given, [](char c) { return c >= ' ' && c <= '~'; });
  if (plain && !given.empty() && given.size() <= kMaxIdLength) return std::string(given);
  return openai::new_request_id();
}

/// The client may have left while this waited for a thread.
awaitable<std::optional<HttpReply>> advance(Exchange& exchange, std::stop_token client_gone) {
  if (client_gone.stop_requested()) co_return std::nullopt;
  co_return exchange.advance();
}

/// How the reply to the current request goes on the wire.
struct Framing {
  std::string request_id;
  bool keep_alive = false;
  bool chunked = false;  ///< An HTTP/1.0 client learns of a stream's end when the socket closes.
  bool head_only = false;
  std::string headers;
  std::string path;  ///< Of a request that is refused here. It decides the error's form.

  std::string head(const HttpReply& reply) const {
    std::string length;
    if (!reply.more) length = fmt::format("Content-Length: {}\r\n", reply.body.size());
    if (reply.more && chunked) length = "Transfer-Encoding: chunked\r\n";
    const std::string_view reason = http::obsolete_reason(http::int_to_status(reply.status));
    return fmt::format(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nX-Request-Id: {}\r\nConnection: {}\r\n{}{}{}\r\n",
        reply.status, reason, reply.content_type, request_id, keep_alive ? "keep-alive" : "close",
        length, headers, reply.headers);
  }

  std::string whole(const HttpReply& reply) const {
    return head_only ? head(reply) : head(reply) + reply.body;
  }

  std::string part(const HttpReply& reply) const {
    if (!chunked) return reply.body;
    std::string bytes;
    if (!reply.body.empty()) bytes = fmt::format("{:x}\r\n{}\r\n", reply.body.size(), reply.body);
    if (!reply.more) bytes += "0\r\n\r\n";
    return bytes;
  }
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Connections& all)
      : all_(all),
        over_limit_(all.within_limit >= all.limit),
        idle_timeout_(over_limit_ ? std::min(kBriefWait, all.idle_limit) : all.idle_limit),
        stream_(std::move(socket), all.tls.get()),
        deadline_(stream_.executor()),
        wakeup_(stream_.executor(), asio::steady_timer::time_point::max()) {
    closer_ = all_.closers.insert(all_.closers.end(), [this] { close(); });
    if (!over_limit_) ++all_.within_limit;
  }

  ~Connection() {
    all_.closers.erase(closer_);
    if (!over_limit_) --all_.within_limit;
  }

  awaitable<void> run() {
    std::optional<HttpReply> refusal;
    try {
      set_deadline(idle_timeout_);
      const bool understood = co_await stream_.handshake();
      if (!understood) {
        throw openai::Refusal(400, "tls_required", "this port takes TLS; use https:// in the URL");
      }
      do {
        co_await serve_request();
      } while (framing_.keep_alive);
    } catch (const openai::Refusal& error) {
      refusal = http_error(error, framing_.path);
    }
    if (refusal) {
      framing_.keep_alive = false;
      if (framing_.request_id.empty()) framing_.request_id = openai::new_request_id();
      co_await send(framing_.whole(*refusal));
    }
    co_await linger();
  }

  void close() {
    stream_.close();
    wakeup_.cancel();
    closed_.request_stop();
  }

 private:
  awaitable<void> serve_request() {
    framing_ = {};
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxOrderBytes);
    // One deadline for the whole header, so that a byte at a time cannot hold a connection.
    set_deadline(idle_timeout_);
    while (!parser.is_header_done()) {
      if (!parse(parser)) co_await receive(kHeaderReadBytes);
    }
    HttpRequest request = take_header(parser);
    if (request.path != relay::kPath || request.method != "POST") {
      if (parser.content_length().value_or(0) > kMaxBodyBytes) refuse(http::error::body_limit);
      parser.body_limit(kMaxBodyBytes);
    }

    // Counted first: a drain that begins after `screen` must find this request open.
    const Tally open(all_.open_requests);
    if (const std::optional<HttpReply> reply = all_.service.screen(request)) {
      if (!parser.is_done()) framing_.keep_alive = false;
      co_await send(framing_.whole(*reply));
      co_return;
    }
    // It lasts until the reply is sent, since what is made from a body does.
    openai::ByteClaim claim(&all_.bodies);
    co_await read_body(parser, claim);
    request.body = std::move(parser.get().body());
    const std::unique_ptr<Exchange> exchange = all_.service.open(std::move(request), waker());
    co_await answer(*exchange);
  }

  HttpRequest take_header(const Parser& parser) {
    const auto& header = parser.get();
    framing_ = {.request_id = choose_id(header["X-Request-Id"]),
                .keep_alive = parser.keep_alive() && !over_limit_,
                .chunked = header.version() >= 11,
                .head_only = header.method() == http::verb::head};
    HttpRequest request;
    request.method = framing_.head_only ? "GET" : std::string(header.method_string());
    request.path = path_of(parser);
    const std::string_view target = header.target();
    request.query = target.substr(std::min(request.path.size() + 1, target.size()));
    request.authorization = std::string(header[http::field::authorization]);
    request.api_key = std::string(header["X-Api-Key"]);
    if (stream_.is_secure()) request.scheme = "https";
    request.host = std::string(header[http::field::host]);
    request.origin = std::string(header[http::field::origin]);
    request.preflight_headers = std::string(header[http::field::access_control_request_headers]);
    request.id = framing_.request_id;
    request.over_connection_limit = over_limit_;
    request.client_gone = closed_.get_token();
    framing_.path = request.path;
    framing_.headers = all_.service.common_headers(request);
    return request;
  }

  awaitable<void> read_body(Parser& parser, openai::ByteClaim& claim) {
    claim.raise_to(parser.content_length().value_or(0));
    const bool waits = boost::beast::iequals(parser.get()[http::field::expect], "100-continue");
    if (waits && framing_.chunked && !parser.is_done()) {
      co_await send("HTTP/1.1 100 Continue\r\n\r\n");
    }
    const auto start = std::chrono::steady_clock::now();
    while (!parser.is_done()) {
      const bool parsed = parse(parser);
      const size_t received = parser.get().body().size();
      claim.raise_to(received);
      if (parsed) continue;
      // A body earns time as it comes, so that a byte now and then cannot hold its claim.
      const auto behind = std::chrono::duration_cast<std::chrono::milliseconds>(
          std::chrono::steady_clock::now() - start -
          std::chrono::milliseconds(received * 1000 / kSlowestBytesPerSecond));
      set_deadline(std::min(idle_timeout_, idle_timeout_ - behind));
      co_await receive(kBodyReadBytes);
    }
    buffer_.shrink_to_fit();
  }

  /// Feeds the parser from the buffer. Returns false if it needs more.
  bool parse(Parser& parser) {
    if (buffer_.size() == 0) return false;
    error_code error;
    buffer_.consume(parser.put(buffer_.data(), error));
    if (error && framing_.path.empty()) framing_.path = path_of(parser);
    if (error && error != http::error::need_more) refuse(error);
    // The parser sets no limit on a chunk's own header.
    if (error && buffer_.size() > kMaxHeaderBytes) refuse(http::error::header_limit);
    return !error;
  }

  awaitable<void> answer(Exchange& exchange) {
    // So that it is noticed at once if the client leaves. What it sends is its next request.
    watching_ = true;
    if (buffer_.size() < kMaxHeaderBytes) read(kHeaderReadBytes);
    HttpReply reply = co_await next_part(exchange);
    if (!reply.more && !framing_.head_only && reply.body.size() > openai::ByteBudget::kSmallBytes) {
      co_await send(framing_.head(reply));
      co_await send(std::move(reply.body));
    } else if (!reply.more) {
      co_await send(framing_.whole(reply));
    } else {
      framing_.keep_alive = framing_.keep_alive && framing_.chunked;
      co_await send(framing_.head(reply) + framing_.part(reply));
    }
    while (reply.more) {
      reply = co_await next_part(exchange);
      co_await send(framing_.part(reply));
    }
    watching_ = false;
  }

  awaitable<HttpReply> next_part(Exchange& exchange) {
    deadline_.cancel();  // The wait is now the server's doing.
    std::optional<HttpReply> reply;
    while (!reply) {
      if (!stream_.is_open()) throw ClientGone();
      if (!exchange.ready()) {
        co_await wakeup_.async_wait(kNoThrow);
      } else if (const Pace pace = exchange.pace(); pace != Pace::quick) {
        std::optional<asio::thread_pool> own;
        asio::thread_pool& pool = pool_for(pace, own);
        reply = co_await asio::co_spawn(pool, advance(exchange, closed_.get_token()),
                                        asio::use_awaitable);
      } else {
        reply = exchange.advance();
      }
    }
    co_return std::move(*reply);
  }

  asio::thread_pool& pool_for(Pace pace, std::optional<asio::thread_pool>& own) {
    if (pace == Pace::slow) return all_.workers;
    try {
      return pace == Pace::waits ? own.emplace(1) : all_.bulk_workers;
    } catch (const boost::system::system_error&) {  // No more threads can be had.
      return all_.bulk_workers;
    }
  }

  std::function<void()> waker() {
    return [executor = stream_.executor(), weak = weak_from_this()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->wakeup_.cancel();
      });
    };
  }

  /// Adds to the buffer when the client sends, or closes when it leaves. Under TLS a read cannot be
  /// called off, so one that began while a reply was being made serves for the next request.
  void read(size_t most) {
    if (std::exchange(reading_, true)) return;
    incoming_.resize(most);
    incoming_.shrink_to_fit();
    stream_.read_some(asio::buffer(incoming_),
                      std::bind_front(&Connection::on_read, shared_from_this()));
  }

  void on_read(const error_code& error, size_t count) {
    reading_ = false;
    if (error) return close();
    buffer_.commit(asio::buffer_copy(buffer_.prepare(count), asio::buffer(incoming_, count)));
    wakeup_.cancel();
    if (watching_ && buffer_.size() < kMaxHeaderBytes) read(kHeaderReadBytes);
  }

  awaitable<void> receive(size_t most) {
    read(most);
    while (reading_ && stream_.is_open()) co_await wakeup_.async_wait(kNoThrow);
    if (!stream_.is_open()) throw ClientGone();
  }

  awaitable<void> send(std::string bytes) {
    for (asio::const_buffer rest = asio::buffer(bytes); rest.size() > 0;) {
      set_deadline(idle_timeout_);
      rest += co_await stream_.write_some(rest);
    }
  }

  /// Closing with unread input would reset the connection, and the client might lose the reply.
  awaitable<void> linger() {
    set_deadline(kBriefWait);
    co_await stream_.end_writing();
    while (true) {
      buffer_.clear();
      co_await receive(kBodyReadBytes);
    }
  }

  void set_deadline(std::chrono::milliseconds delay) {
    deadline_.expires_after(delay);
    deadline_.async_wait([weak = weak_from_this()](const error_code& error) {
      if (const auto self = weak.lock(); self && !error) self->close();
    });
  }

  Connections& all_;
  std::list<std::function<void()>>::iterator closer_;
  const bool over_limit_;
  const std::chrono::milliseconds idle_timeout_;
  Stream stream_;
  asio::steady_timer deadline_;
  asio::steady_timer wakeup_;  ///< Never expires; cancelling it wakes the coroutine.
  boost::beast::flat_buffer buffer_;
  Framing framing_;
  std::stop_source closed_;
  std::vector<char>
      incoming_;  ///< Where a read puts its bytes, since `buffer_` may move meanwhile.
  bool reading_ = false;
  bool watching_ = false;  ///< Each read is followed by another.
};

}  // namespace

awaitable<void> serve_connection(tcp::socket socket, Connections& connections) {
  if (connections.closed) co_return;
  try {
    const auto connection = std::make_shared<Connection>(std::move(socket), connections);
    // However this ends. A read that is under way would keep the connection alive.
    const auto close = [](Connection* ended) { ended->close(); };
    const std::unique_ptr<Connection, decltype(close)> closer(connection.get(), close);
    co_await connection->run();
  } catch (const ClientGone&) {
    co_return;
  } catch (const boost::system::system_error&) {  // The same, as a socket's own calls report it.
    co_return;
  }
}

}  // namespace lockstep
