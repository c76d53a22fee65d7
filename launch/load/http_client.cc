#include "launch/load/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "core/fail.h"

namespace lockstep::load {
namespace {

using namespace std::chrono_literals;

constexpr size_t max_kept_body = size_t{16} << 20;
constexpr long connect_seconds = 30;
constexpr HttpClient::Seconds longest_poll{1};

template <auto Release>
struct Releaser {
  void operator()(auto* handle) const { Release(handle); }
};

struct Transfer {
  HttpRequest request;
  std::string kept_body;
  std::unique_ptr<CURL, Releaser<curl_easy_cleanup>> handle{curl_easy_init()};

  int status() const {
    long code = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &code);
    return static_cast<int>(code);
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

void check(CURLMcode code) {
  if (code != CURLM_OK) fail("the HTTP client failed: {}", curl_multi_strerror(code));
}

}  // namespace

struct HttpClient::State {
  Seconds timeout;
  std::unique_ptr<curl_slist, Releaser<curl_slist_free_all>> headers;
  std::unique_ptr<CURLM, Releaser<curl_multi_cleanup>> multi{curl_multi_init()};
  /// Last, since each handle leaves `multi` as it is released.
  std::unordered_map<CURL*, std::unique_ptr<Transfer>> transfers;

  void add_header(const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  }
};

HttpClient::HttpClient(const std::string& api_key, Seconds timeout)
    : state_(std::make_unique<State>()) {
  if (!state_->multi) fail("cannot start the HTTP client");
  state_->timeout = timeout;
  state_->add_header("Content-Type: application/json");
  state_->add_header("Expect:");  // Or a long prompt would wait for a round trip.
  if (!api_key.empty()) state_->add_header("Authorization: Bearer " + api_key);
}

HttpClient::~HttpClient() = default;

void HttpClient::start(HttpRequest request) {
  auto transfer = std::make_unique<Transfer>();
  transfer->request = std::move(request);
  CURL* handle = transfer->handle.get();
  if (!handle) fail("cannot start an HTTP request");

  curl_easy_setopt(handle, CURLOPT_URL, transfer->request.url.c_str());
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "lockstep/" LOCKSTEP_VERSION);
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, state_->headers.get());
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, connect_seconds);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT_MS, std::lround(std::ceil(state_->timeout / 1ms)));
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, transfer.get());
  if (const std::string& body = transfer->request.body; !body.empty()) {
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body.c_str());
  }
  check(curl_multi_add_handle(state_->multi.get(), handle));
  state_->transfers.emplace(handle, std::move(transfer));
}

int HttpClient::active() const { return static_cast<int>(state_->transfers.size()); }

void HttpClient::poll(Seconds timeout) {
  CURLM* multi = state_->multi.get();
  const double milliseconds = std::ceil(std::clamp(timeout, Seconds{0}, longest_poll) / 1ms);
  check(curl_multi_poll(multi, nullptr, 0, static_cast<int>(milliseconds), nullptr));
  int remaining = 0;
  check(curl_multi_perform(multi, &remaining));

  while (const CURLMsg* message = curl_multi_info_read(multi, &remaining)) {
    const CURLcode code = message->data.result;
    const auto transfer = std::move(state_->transfers.extract(message->easy_handle).mapped());
    check(curl_multi_remove_handle(multi, transfer->handle.get()));
    transfer->request.on_end({.status = transfer->status(),
                              .failure = code == CURLE_OK ? "" : curl_easy_strerror(code),
                              .body = std::move(transfer->kept_body)});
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
