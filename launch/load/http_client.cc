#include "launch/load/http_client.h"

#include <curl/curl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <span>
#include <unordered_map>
#include <utility>

#include "core/fail.h"

namespace lockstep::load {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t max_kept_body = size_t{16} << 20;
constexpr long connect_seconds = 30;
constexpr HttpClient::Seconds longest_poll{1};

template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { Release(handle); }
};

struct OwnedFile {
  const int number;
  ~OwnedFile() { ::close(number); }
};

struct Transfer {
  HttpClient::Ticket ticket = 0;
  HttpRequest request;
  std::string kept_body;
  std::unique_ptr<curl_slist, Releaser<curl_slist_free_all>> headers;
  std::unique_ptr<CURL, Releaser<curl_easy_cleanup>> handle{curl_easy_init()};

  long info(CURLINFO what) const {
    long value = 0;
    curl_easy_getinfo(handle.get(), what, &value);
    return value;
  }
  int status() const { return static_cast<int>(info(CURLINFO_RESPONSE_CODE)); }

  void add_header(const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
};

size_t receive(char* data, size_t /*one*/, size_t size, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  if (transfer.request.on_data && transfer.status() == 200) {
    transfer.request.on_data({data, size});
  } else {
    transfer.kept_body.append(data, std::min(size, max_kept_body - transfer.kept_body.size()));
  }
  return size;
}

size_t receive_header(char* data, size_t /*one*/, size_t size, void* context) {
  const auto& transfer = *static_cast<Transfer*>(context);
  const bool last = std::string_view(data, size) == "\r\n";
  if (last && transfer.request.on_accepted && transfer.status() == 200) {
    transfer.request.on_accepted();
  }
  return size;
}

void check(CURLMcode code) {
  if (code != CURLM_OK) fail("the HTTP client failed: {}", curl_multi_strerror(code));
}

}  // namespace

// curl's own loop visits every transfer at each turn, which is too slow for thousands of streams.
struct HttpClient::State {
  std::string api_key;
  Seconds timeout;
  Proxy proxy;
  OwnedFile sockets{epoll_create1(EPOLL_CLOEXEC)};
  OwnedFile bell{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  std::optional<Clock::time_point> timer;
  Ticket tickets = 0;
  std::unique_ptr<CURLM, Releaser<curl_multi_cleanup>> multi{curl_multi_init()};
  /// Last, since each handle leaves `multi` as it is released.
  std::unordered_map<Ticket, std::unique_ptr<Transfer>> transfers;

  static int watch(CURL* /*handle*/, curl_socket_t socket, int what, void* state, void* /*own*/) {
    const int sockets = static_cast<State*>(state)->sockets.number;
    epoll_event event{.events = (what & CURL_POLL_IN ? uint32_t{EPOLLIN} : 0) |
                                (what & CURL_POLL_OUT ? uint32_t{EPOLLOUT} : 0),
                      .data = {.fd = socket}};
    if (event.events == 0) {
      epoll_ctl(sockets, EPOLL_CTL_DEL, socket, nullptr);
    } else if (epoll_ctl(sockets, EPOLL_CTL_MOD, socket, &event) != 0) {
      epoll_ctl(sockets, EPOLL_CTL_ADD, socket, &event);
    }
    return 0;
  }

  static int set_timer(CURLM* /*multi*/, long milliseconds, void* state) {
    std::optional<Clock::time_point>& timer = static_cast<State*>(state)->timer;
    timer = milliseconds < 0 ? std::nullopt : std::optional(Clock::now() + milliseconds * 1ms);
    return 0;
  }

  void act(curl_socket_t socket, uint32_t events) const {
    const int ready = (events & (EPOLLIN | EPOLLHUP) ? CURL_CSELECT_IN : 0) |
                      (events & EPOLLOUT ? CURL_CSELECT_OUT : 0) |
                      (events & EPOLLERR ? CURL_CSELECT_ERR : 0);
    int running = 0;
    check(curl_multi_socket_action(multi.get(), socket, ready, &running));
  }
};

HttpClient::HttpClient(const std::string& api_key, Seconds timeout, Proxy proxy)
    : state_(new State{.api_key = api_key, .timeout = timeout, .proxy = proxy}) {
  CURLM* multi = state_->multi.get();
  if (!multi || state_->sockets.number < 0 || state_->bell.number < 0) {
    fail("cannot start the HTTP client");
  }
  State::watch(nullptr, state_->bell.number, CURL_POLL_IN, state_.get(), nullptr);
  curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, State::watch);
  curl_multi_setopt(multi, CURLMOPT_SOCKETDATA, state_.get());
  curl_multi_setopt(multi, CURLMOPT_TIMERFUNCTION, State::set_timer);
  curl_multi_setopt(multi, CURLMOPT_TIMERDATA, state_.get());
}

HttpClient::~HttpClient() = default;

HttpClient::Ticket HttpClient::start(HttpRequest request) {
  auto transfer = std::make_unique<Transfer>();
  const Ticket ticket = transfer->ticket = ++state_->tickets;
  const Seconds timeout = request.timeout.value_or(state_->timeout);
  transfer->add_header("Content-Type: application/json");
  transfer->add_header("Expect:");  // Or a long prompt would wait for a round trip.
  if (!state_->api_key.empty()) transfer->add_header("Authorization: Bearer " + state_->api_key);
  if (!request.id.empty()) transfer->add_header("X-Request-Id: " + request.id);
  transfer->request = std::move(request);
  CURL* handle = transfer->handle.get();
  if (!handle) fail("cannot start an HTTP request");

  curl_easy_setopt(handle, CURLOPT_URL, transfer->request.url.c_str());
  curl_easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L);
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "lockstep/" LOCKSTEP_VERSION);
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, transfer->headers.get());
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, connect_seconds);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, std::lround(std::ceil(timeout / 1ms)));
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, transfer.get());
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, receive_header);
  curl_easy_setopt(handle, CURLOPT_HEADERDATA, transfer.get());
  curl_easy_setopt(handle, CURLOPT_PRIVATE, transfer.get());
  if (state_->proxy == Proxy::none) curl_easy_setopt(handle, CURLOPT_PROXY, "");
  if (const char* file = std::getenv("SSL_CERT_FILE"); file && *file) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, file);
  }
  if (const std::string& body = transfer->request.body; !body.empty()) {
    curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body.size()));
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body.c_str());
  }
  check(curl_multi_add_handle(state_->multi.get(), handle));
  state_->transfers.emplace(ticket, std::move(transfer));
  return ticket;
}

void HttpClient::cancel(Ticket ticket) {
  if (const auto entry = state_->transfers.extract(ticket)) {
    check(curl_multi_remove_handle(state_->multi.get(), entry.mapped()->handle.get()));
  }
}

void HttpClient::set_paused(Ticket ticket, bool paused) {
  const auto found = state_->transfers.find(ticket);
  if (found == state_->transfers.end()) return;
  curl_easy_pause(found->second->handle.get(), paused ? CURLPAUSE_RECV : CURLPAUSE_CONT);
}

void HttpClient::wake() const { eventfd_write(state_->bell.number, 1); }

int HttpClient::active() const { return static_cast<int>(state_->transfers.size()); }

void HttpClient::poll(Seconds timeout) {
  State& state = *state_;
  if (state.timer) timeout = std::min<Seconds>(timeout, *state.timer - Clock::now());
  const double milliseconds = std::ceil(std::clamp(timeout, Seconds{0}, longest_poll) / 1ms);
  std::array<epoll_event, 1024> events;
  const int count = epoll_wait(state.sockets.number, events.data(), events.size(),
                               static_cast<int>(milliseconds));
  for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
    if (eventfd_t rings = 0; event.data.fd == state.bell.number) {
      eventfd_read(state.bell.number, &rings);
    } else {
      state.act(event.data.fd, event.events);
    }
  }
  if (state.timer && *state.timer <= Clock::now()) {
    state.act(CURL_SOCKET_TIMEOUT, 0);
    long left = 0;  // curl sets no timer anew if, by its own clock, the time has not quite come.
    check(curl_multi_timeout(state.multi.get(), &left));
    State::set_timer(nullptr, left, &state);
  }

  int remaining = 0;
  while (const CURLMsg* message = curl_multi_info_read(state.multi.get(), &remaining)) {
    const CURLcode code = message->data.result;
    void* own = nullptr;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &own);
    const auto transfer =
        std::move(state.transfers.extract(static_cast<Transfer*>(own)->ticket).mapped());
    check(curl_multi_remove_handle(state.multi.get(), transfer->handle.get()));
    transfer->request.on_end({.status = transfer->status(),
                              .failure = code == CURLE_OK ? "" : curl_easy_strerror(code),
                              .body = std::move(transfer->kept_body),
                              .sent = transfer->info(CURLINFO_REQUEST_SIZE) > 0,
                              .timed_out = code == CURLE_OPERATION_TIMEDOUT});
  }
}

HttpResult HttpClient::fetch(HttpRequest request) {
  HttpResult fetched;
  request.on_end = [&](HttpResult result) { fetched = std::move(result); };
  start(std::move(request));
  while (active() > 0) poll(longest_poll);
  return fetched;
}

}  // namespace lockstep::load
