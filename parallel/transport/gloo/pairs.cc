#include "parallel/transport/gloo/pairs.h"

#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <linux/filter.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <functional>
#include <future>
#include <utility>

#include "core/descriptor.h"

namespace lockstep {
namespace {

namespace tcp = gloo::transport::tcp;

/// Since 2025 the constructor takes one more argument.
template <typename Base>
struct AnyPair : Base {
  static constexpr std::chrono::milliseconds kNever{0};
  static constexpr bool kOlder =
      std::constructible_from<Base, tcp::Context*, tcp::Device*, int, std::chrono::milliseconds>;

  AnyPair(tcp::Context* context, tcp::Device* device, int peer)
    requires kOlder
      : Base(context, device, peer, kNever) {}
  AnyPair(tcp::Context* context, tcp::Device* device, int peer)
    requires(!kOlder)
      : Base(context, device, peer, kNever, false) {}
};

class AdoptedPair final : public AnyPair<tcp::Pair> {
 public:
  using AnyPair::AnyPair;
  AdoptedPair(const AdoptedPair&) = delete;
  // Gloo's thread must be done with it before its overrides are gone.
  ~AdoptedPair() override { shut(); }

  void adopt(Socket socket) {
    const std::scoped_lock lock(m_);
    if (fd_ >= 0) {
      device_->unregisterDescriptor(fd_, this);
      ::close(fd_);
    }
    fd_ = socket.release();
    changeState(CONNECTED);
    device_->registerDescriptor(fd_, EPOLLIN, this);
  }

  bool is_closed() {
    const std::scoped_lock lock(m_);
    return state_ == CLOSED;
  }

  void shut() { signalExceptionExternal("the job has ended"); }

 private:
  /// Gloo would raise SIGPIPE in the host.
  bool write(tcp::Op& op) override {
    sigset_t broken_pipe;
    sigset_t before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    const bool whole = tcp::Pair::write(op);
    constexpr timespec kAtOnce{};
    if (!whole && errno == EPIPE) sigtimedwait(&broken_pipe, nullptr, &kAtOnce);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return whole;
  }

  /// Nothing on Gloo's thread would catch an error.
  void handleReadWrite(int events) override {
    try {
      tcp::Pair::handleReadWrite(events);
    } catch (const std::exception&) {
      if (!ex_) signalException(std::current_exception());
    }
  }
};

#if __has_include(<gloo/transport/tcp/listener.h>)

/// Since 2023 a device keeps one listener, here on loopback. This has the kernel drop all that is
/// sent to it.
void seal_listener(const tcp::Address& address) {
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(file.path().filename());
    int listens = 0;
    socklen_t size = sizeof(listens);
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    const tcp::Address unnumbered(address.getSockaddr());
    if (!listens || tcp::Address::fromSockName(descriptor).str() != unnumbered.str()) continue;
    sock_filter drop{.code = BPF_RET | BPF_K};
    const sock_fprog filter{.len = 1, .filter = &drop};
    if (setsockopt(descriptor, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) == 0) return;
  }
  fail("cannot close Gloo's own port to strangers: {}", errno_text());
}

void admit_nobody(tcp::Device& device, tcp::Context& context, const std::function<void()>& work) {
  seal_listener(AdoptedPair(&context, &device, context.rank).address());
  work();
}

#else

/// Before that, each new pair listens until it is adopted. If that is done on Gloo's own thread,
/// no connection can be accepted meanwhile.
void admit_nobody(tcp::Device& device, tcp::Context& /*context*/,
                  const std::function<void()>& work) {
  struct Errand final : tcp::Handler {
    void handleEvents(int /*events*/) override { std::exchange(task, {})(); }
    std::packaged_task<void()> task;
  } errand;
  const int bell = eventfd(1, EFD_CLOEXEC);
  if (bell < 0) fail("cannot start Gloo: {}", errno_text());
  errand.task = std::packaged_task<void()>([&] {
    device.unregisterDescriptor(bell, &errand);
    close(bell);
    work();
  });
  std::future<void> done = errand.task.get_future();
  device.registerDescriptor(bell, EPOLLIN, &errand);
  done.get();
}

#endif

std::shared_ptr<tcp::Device> make_device() {
  return std::static_pointer_cast<tcp::Device>(tcp::CreateDevice("127.0.0.1"));
}

}  // namespace

GlooPairs::GlooPairs(int own_rank, std::vector<Socket> sockets)
    : Context(make_device(), own_rank, static_cast<int>(sockets.size())) {
  admit_nobody(*device_, *this, [&] {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      auto pair = std::make_unique<AdoptedPair>(this, device_.get(), peer);
      pair->adopt(std::move(sockets[peer]));
      pairs_[peer] = std::move(pair);
    }
  });
}

bool GlooPairs::is_closed(int peer) { return static_cast<AdoptedPair&>(*pairs_[peer]).is_closed(); }

void GlooPairs::close_all() {
  for (const auto& pair : pairs_) {
    if (pair) static_cast<AdoptedPair&>(*pair).shut();
  }
}

void GlooBuffer::start(Way way, int peer, uint64_t slot, size_t offset, size_t bytes) {
  try {
    way == Way::in ? UnboundBuffer::recv(peer, slot, offset, bytes)
                   : UnboundBuffer::send(peer, slot, offset, bytes);
  } catch (const std::exception&) {
    signalException(std::current_exception());
  }
}

GlooBuffer::Outcome GlooBuffer::test(Way way, std::chrono::milliseconds longest) {
  int& completions = way == Way::in ? recvCompletions_ : sendCompletions_;
  const auto ended = [&] { return completions > 0 || ex_; };
  std::unique_lock lock(m_);
  if (longest.count() > 0) (way == Way::in ? recvCv_ : sendCv_).wait_for(lock, longest, ended);
  if (completions == 0) return ex_ ? Outcome::failed : Outcome::pending;
  --completions;
  return Outcome::done;
}

std::string GlooBuffer::failure() {
  const std::scoped_lock lock(m_);
  try {
    throwIfException();
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

}  // namespace lockstep
