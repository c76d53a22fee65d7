#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

struct Endpoint {
  std::string address;  ///< In numbers.
  int port = 0;

  bool is_loopback() const;
  bool operator==(const Endpoint&) const = default;
};

/// Throws if the name has no address.
std::vector<Endpoint> resolve(const std::string& host, int port);
/// Nothing if `host` is a name.
std::optional<Endpoint> parse_endpoint(const std::string& host, int port);

/// A TCP socket on which no call waits. One that could not be made is false, and `errno` says why.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(other.release()) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  /// An empty address is every address of this host.
  static Socket listen(const Endpoint& at);
  /// Once it can be written to, `error` gives the outcome.
  static Socket begin_connecting(const Endpoint& to);
  Socket accept() const;

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  int error() const;
  Endpoint local() const;
  Endpoint remote() const;

  /// Appends what has arrived, until `text` has `size` bytes. False once the connection has ended.
  bool read_up_to(std::string& text, size_t size) const;
  /// Sends what fits, and removes it from `bytes`. False once the connection has ended.
  bool write_some(std::string_view& bytes) const;

 private:
  explicit Socket(int descriptor);

  int descriptor_ = -1;
};

}  // namespace lockstep
