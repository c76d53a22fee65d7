#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>

// After <utility>, which Boost 1.81's coroutine headers need and do not include.
#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "launch/server/tls_options.h"

// Asio's TLS is slow to compile, so only stream.cc sees it.
namespace lockstep {

struct TlsContext;

/// Null if the options ask for no TLS. Throws if a file or a setting is at fault.
std::shared_ptr<TlsContext> load_tls(const TlsOptions& options);

/// A client's socket, with or without TLS. One read and one write may be under way at a time. The
/// coroutines throw `boost::system::system_error` once the connection has ended.
class Stream {
 public:
  using ReadHandler = std::function<void(const boost::system::error_code&, size_t)>;

  Stream(boost::asio::ip::tcp::socket socket, TlsContext* tls);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// False if TLS is wanted and the client speaks plain HTTP. What is written then goes plain too.
  boost::asio::awaitable<bool> handshake();
  void read_some(boost::asio::mutable_buffer target, ReadHandler done);
  boost::asio::awaitable<size_t> write_some(boost::asio::const_buffer bytes);
  /// Tells the client that no more will come. What is read afterwards is fit only to be dropped.
  boost::asio::awaitable<void> end_writing();
  void close();

  bool is_open() const { return socket_.is_open(); }
  bool is_secure() const { return secure_; }
  boost::asio::any_io_executor executor() { return socket_.get_executor(); }

 private:
  struct Tls;

  boost::asio::ip::tcp::socket socket_;
  std::unique_ptr<Tls> tls_;
  bool secure_;  ///< Whether bytes still pass through `tls_`.
};

}  // namespace lockstep
