#include "launch/server/http_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "core/fail.h"
#include "launch/server/connection.h"

// After connection.h, which prepares for Boost's coroutine headers.
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace lockstep {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

/// Raises the limit on open files, and returns how many connections may be served under it. The
/// rest is for the engine, and for answering those over the limit.
int make_room_for(int connections, int files_each, const Logger& log) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return connections;
  const rlimit raised{limit.rlim_max, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  const rlim_t room = (limit.rlim_cur - limit.rlim_cur / 4) / files_each;
  if (room >= static_cast<rlim_t>(connections)) return connections;
  log.warn("serving {} connections at most, since only {} files may be open; raise `ulimit -n`",
           room, limit.rlim_cur);
  return static_cast<int>(room);
}

tcp::acceptor listen_on(asio::io_context& io, const std::string& host, uint16_t port) {
  try {
    const auto found =
        tcp::resolver(io).resolve(host, std::to_string(port), tcp::resolver::passive);
    // A name such as "localhost" has both kinds of address, and more clients try IPv4.
    const auto v4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    return {io, (v4 != found.end() ? v4 : found.begin())->endpoint()};
  } catch (const boost::system::system_error& error) {
    reject("cannot listen on {} port {}: {}; choose another --host or --port", host, port,
           error.code().message());
  }
}

std::string url_of(const tcp::endpoint& endpoint, bool tls) {
  const std::string host = endpoint.address().to_string();
  return fmt::format("http{}://{}:{}", tls ? "s" : "",
                     endpoint.address().is_v6() ? "[" + host + "]" : host, endpoint.port());
}

}  // namespace

class HttpServer::Impl {
 public:
  Impl(HttpService& service, const HttpOptions& options)
      : log_(options.log),
        acceptor_(listen_on(io_, options.host, options.port)),
        url_(url_of(acceptor_.local_endpoint(), options.tls.certfile.has_value())),
        workers_(options.workers),
        bulk_workers_(options.bulk_workers),
        connections_{
            .service = service,
            .workers = workers_,
            .bulk_workers = bulk_workers_,
            .idle_limit = std::chrono::duration_cast<std::chrono::milliseconds>(
                std::chrono::duration<double>(options.idle_seconds)),
            .limit = make_room_for(options.max_connections, options.files_per_connection, log_),
            .bodies = {"bodies", "--max-total-body-bytes", options.max_total_body_bytes},
            .tls = load_tls(options.tls)} {
    spawn(accept());
    thread_ = std::thread([this] { io_.run(); });
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only bad_alloc, and the thread cannot be left.
  ~Impl() {
    asio::post(io_, [this] { close(); });
    thread_.join();
  }

  const std::string& url() const { return url_; }
  int open_requests() const { return connections_.open_requests; }

 private:
  void spawn(asio::awaitable<void> task) {
    asio::co_spawn(io_, std::move(task), [this](const std::exception_ptr& failure) {
      try {
        if (failure) std::rethrow_exception(failure);
      } catch (const std::exception& error) {
        log_.warn("dropped a connection: {}", error.what());
      }
    });
  }

  asio::awaitable<void> accept() {
    asio::steady_timer pause(io_);
    while (!connections_.closed) {
      tcp::socket socket(io_);
      const auto [error] =
          co_await acceptor_.async_accept(socket, asio::as_tuple(asio::use_awaitable));
      if (!error) {
        spawn(serve_connection(std::move(socket), connections_));
        continue;
      }
      // Out of descriptors, most likely. Clients wait in the kernel's backlog until one is free.
      pause.expires_after(std::chrono::milliseconds(20));
      co_await pause.async_wait(asio::use_awaitable);
    }
  }

  /// Every coroutine then runs to its end, and the thread with the last of them.
  void close() {
    connections_.closed = true;
    acceptor_.close();
    for (const auto& closer : connections_.closers) closer();
  }

  const Logger log_;
  asio::io_context io_;
  tcp::acceptor acceptor_;
  const std::string url_;
  asio::thread_pool workers_;
  asio::thread_pool bulk_workers_;
  Connections connections_;
  std::thread thread_;
};

HttpServer::HttpServer(HttpService& service, const HttpOptions& options)
    : impl_(std::make_unique<Impl>(service, options)) {}

HttpServer::~HttpServer() = default;

const std::string& HttpServer::url() const { return impl_->url(); }
int HttpServer::open_requests() const { return impl_->open_requests(); }

}  // namespace lockstep
