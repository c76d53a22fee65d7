#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <utility>

// After <utility>, which Boost 1.81's coroutine headers need and do not include.
#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/thread_pool.hpp>

#include "launch/openai/byte_budget.h"
#include "launch/server/http.h"
#include "launch/server/stream.h"

namespace lockstep {

/// What the connections of one server share. All but `open_requests` belongs to the sockets'
/// thread.
struct Connections {
  HttpService& service;
  boost::asio::thread_pool& workers;
  boost::asio::thread_pool& bulk_workers;
  std::chrono::milliseconds idle_limit;
  int limit;
  openai::ByteBudget bodies;
  std::shared_ptr<TlsContext> tls;  ///< Null for plain HTTP.

  int within_limit = 0;
  std::atomic<int> open_requests = 0;
  std::list<std::function<void()>> closers;  ///< One for each connection, which it ends.
  bool closed = false;
};

/// Answers one client's requests until the connection ends. A client over the limit gets a moment
/// for a single request, so that it can be told why, or be a health check.
boost::asio::awaitable<void> serve_connection(boost::asio::ip::tcp::socket socket,
                                              Connections& connections);

}  // namespace lockstep
