#include "parallel/transport/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>

#include "core/fail.h"

namespace lockstep {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct Lookup {
  Lookup(const std::string& host, int port, int flags) {
    const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  }
  Lookup(const Lookup&) = delete;
  ~Lookup() {
    if (first != nullptr) freeaddrinfo(first);
  }

  addrinfo* first = nullptr;
  int status = 0;
};

Endpoint to_endpoint(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int status = getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                                 NI_NUMERICHOST | NI_NUMERICSERV);
  if (status != 0) return {};
  // A listener on all addresses sees IPv4's in IPv6's form.
  constexpr std::string_view kMapped = "::ffff:";
  const std::string text = host.data();
  return {text.starts_with(kMapped) ? text.substr(kMapped.size()) : text, std::stoi(port.data())};
}

Endpoint end_of(int descriptor, int (*get_name)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return get_name(descriptor, address, &size) == 0 ? to_endpoint(address, size) : Endpoint();
}

void set_option(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof(value));
}

bool must_wait() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

bool Endpoint::is_loopback() const { return address.starts_with("127.") || address == "::1"; }

std::vector<Endpoint> resolve(const std::string& host, int port) {
  const Lookup lookup(host, port, 0);
  if (lookup.status != 0) fail("{}", gai_strerror(lookup.status));
  std::vector<Endpoint> found;
  for (const addrinfo* each = lookup.first; each != nullptr; each = each->ai_next)
    found.push_back(to_endpoint(each->ai_addr, each->ai_addrlen));
  return found;
}

std::optional<Endpoint> parse_endpoint(const std::string& host, int port) {
  const Lookup lookup(host, port, AI_NUMERICHOST);
  if (lookup.status != 0) return std::nullopt;
  return to_endpoint(lookup.first->ai_addr, lookup.first->ai_addrlen);
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  // For a host that vanishes while no watchdog runs, as between two engines.
  constexpr int kQuietSeconds = 300;
  set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, kQuietSeconds);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  Socket taken(std::move(other));
  std::swap(descriptor_, taken.descriptor_);
  return *this;
}

Socket::~Socket() {
  const int cause = errno;
  if (descriptor_ >= 0) close(descriptor_);
  errno = cause;
}

Socket Socket::listen(const Endpoint& at) {
  if (at.address.empty()) {
    Socket both = listen({"::", at.port});
    return both || errno == EADDRINUSE ? std::move(both) : listen({"0.0.0.0", at.port});
  }
  const Lookup lookup(at.address, at.port, AI_NUMERICHOST);
  errno = EINVAL;
  if (lookup.status != 0) return {};
  Socket made(socket(lookup.first->ai_family, SOCK_STREAM | kFlags, 0));
  if (!made) return {};
  if (lookup.first->ai_family == AF_INET6) set_option(made.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool bound = bind(made.get(), lookup.first->ai_addr, lookup.first->ai_addrlen) == 0;
  return bound && ::listen(made.get(), SOMAXCONN) == 0 ? std::move(made) : Socket();
}

Socket Socket::begin_connecting(const Endpoint& to) {
  const Lookup lookup(to.address, to.port, AI_NUMERICHOST);
  errno = EINVAL;
  if (lookup.status != 0) return {};
  Socket made(socket(lookup.first->ai_family, SOCK_STREAM | kFlags, 0));
  if (!made) return {};
  const bool done = connect(made.get(), lookup.first->ai_addr, lookup.first->ai_addrlen) == 0;
  return done || errno == EINPROGRESS ? std::move(made) : Socket();
}

Socket Socket::accept() const { return Socket(accept4(descriptor_, nullptr, nullptr, kFlags)); }

int Socket::error() const {
  int code = 0;
  socklen_t size = sizeof(code);
  getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &code, &size);
  return code;
}

Endpoint Socket::local() const { return end_of(descriptor_, getsockname); }
Endpoint Socket::remote() const { return end_of(descriptor_, getpeername); }

bool Socket::read_up_to(std::string& text, size_t size) const {
  const size_t had = text.size();
  if (had >= size) return true;
  text.resize(size);
  const ssize_t count = recv(descriptor_, &text[had], size - had, 0);
  text.resize(count > 0 ? had + count : had);
  return count > 0 || (count < 0 && must_wait());
}

bool Socket::write_some(std::string_view& bytes) const {
  const ssize_t count = send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (count > 0) bytes.remove_prefix(count);
  return count >= 0 || must_wait();
}

}  // namespace lockstep
