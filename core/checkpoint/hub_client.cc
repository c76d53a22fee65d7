#include "core/checkpoint/hub_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <chrono>
#include <exception>
#include <thread>

#include "core/fail.h"
#include "core/utf8_bytes.h"

namespace lockstep {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 120;  // A mirror may fetch a whole file before it answers.
constexpr uint64_t kLongestWaitSeconds = 60;

std::string escaped(std::string_view text, std::string_view also_plain) {
  std::string result;
  for (const char c : text) {
    const bool plain = std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '.' ||
                       c == '_' || also_plain.find(c) != also_plain.npos;
    result += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return result;
}

/// The scheme, host and port. Empty unless `url` is a valid HTTP or HTTPS address.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return utf8::lower_ascii(text ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return {};
  return fmt::format("{}://{}:{}", scheme, part(CURLUPART_HOST), part(CURLUPART_PORT));
}

std::optional<uint64_t> number_after(std::string_view text, std::string_view mark) {
  const size_t at = text.find(mark);
  if (at == text.npos) return std::nullopt;
  uint64_t value = 0;
  const auto read =
      std::from_chars(text.data() + at + mark.size(), text.data() + text.size(), value);
  return read.ec == std::errc() ? std::optional(value) : std::nullopt;
}

bool is_transient(CURLcode code) {
  return code != CURLE_PEER_FAILED_VERIFICATION && code != CURLE_SSL_CACERT_BADFILE &&
         code != CURLE_URL_MALFORMAT && code != CURLE_UNSUPPORTED_PROTOCOL;
}

/// Every reply of the hub has a header such as `RateLimit: "resolvers";r=0;t=55`. Its time counts
/// only when no requests remain.
std::optional<uint64_t> seconds_to_wait(const HubReply& reply) {
  if (const std::optional<uint64_t> seconds = reply.number("retry-after")) return seconds;
  std::string limit = reply.header("ratelimit");
  std::erase(limit, ' ');
  const bool spent = reply.status == 429 && number_after(limit, ";r=") == 0U;
  return spent ? number_after(limit, ";t=") : std::nullopt;
}

/// Words the reply's status, with the hub's own reason, and judges whether waiting can help.
void judge(HubReply& reply) {
  constexpr size_t kLongestReason = 500;
  std::string reason = reply.header("x-error-message").substr(0, kLongestReason);
  std::ranges::replace_if(reason, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  reply.failure = fmt::format("HTTP status {}", reply.status);
  if (!reason.empty()) reply.failure += fmt::format(" \"{}\"", reason);

  const std::optional<uint64_t> wait = seconds_to_wait(reply);
  // A 429 with a reason and no time is for a quota, and not for the rate.
  reply.transient = reply.status == 408 || reply.status >= 500 ||
                    (reply.status == 429 && (wait || reason.empty()));
  if (reply.transient && wait > kLongestWaitSeconds) {
    reply.failure += fmt::format(", asking for a wait of {} s", *wait);
    reply.transient = false;
  }
}

}  // namespace

std::string HubReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

std::optional<uint64_t> HubReply::number(const std::string& name) const {
  const std::string text = header(name);
  const char* end = text.data() + text.size();
  uint64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

/// One exchange with one server.
struct HubClient::Transfer {
  const BodySink* sink = nullptr;  ///< Null for HEAD.
  uint64_t offset = 0;
  uint64_t size = 0;
  long timeout_seconds = 0;

  CURL* curl = nullptr;
  uint64_t received = 0;
  HubReply reply;
  std::exception_ptr thrown;
  bool misfit = false;

  /// Where the body starts in the file. Nothing, if it is not of this file or would leave a gap.
  std::optional<uint64_t> body_start() const {
    if (reply.status == 200) {
      return reply.number("content-length").value_or(size) == size ? std::optional<uint64_t>(0)
                                                                   : std::nullopt;
    }
    const std::string range = reply.header("content-range");  // bytes FIRST-LAST/SIZE
    const std::optional<uint64_t> first = number_after(range, "bytes ");
    const bool fits = first && *first <= offset && number_after(range, "/").value_or(size) == size;
    return fits ? first : std::nullopt;
  }

  static size_t on_header(char* data, size_t /*one*/, size_t size, void* self) {
    auto& headers = static_cast<Transfer*>(self)->reply.headers;
    const std::string_view line(data, size);
    if (line.starts_with("HTTP/")) headers.clear();  // What came before was a proxy's.
    const size_t colon = line.find(':');
    if (colon == line.npos) return size;
    const size_t begin = line.find_first_not_of(" \t\r\n", colon + 1);
    if (begin == line.npos) return size;
    const size_t end = line.find_last_not_of(" \t\r\n") + 1;
    headers[utf8::lower_ascii(line.substr(0, colon))] = line.substr(begin, end - begin);
    return size;
  }

  static size_t on_body(char* data, size_t /*one*/, size_t size, void* self) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    curl_easy_getinfo(transfer.curl, CURLINFO_RESPONSE_CODE, &transfer.reply.status);
    if (!transfer.reply.ok()) return size;
    const std::optional<uint64_t> start = transfer.body_start();
    transfer.misfit = !start;
    if (!start) return 0;
    const uint64_t at = *start + transfer.received;
    transfer.received += size;
    try {
      return (*transfer.sink)(at, {data, size}) ? size : 0;
    } catch (...) {
      transfer.thrown = std::current_exception();  // It must not unwind through C.
      return 0;
    }
  }
};

HubClient::HubClient(HubSettings settings)
    : settings_(std::move(settings)), curl_(curl_easy_init(), curl_easy_cleanup) {
  CURL* curl = curl_.get();
  if (!curl) fail("cannot start libcurl");
  if (origin_of(settings_.endpoint).empty()) {
    reject("HF_ENDPOINT is {}, but must be an http:// or https:// address", settings_.endpoint);
  }
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep/" LOCKSTEP_VERSION);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, Transfer::on_header);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, Transfer::on_body);
  if (!settings_.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, settings_.ca_folder.c_str());
  }
  // From libcurl 7.87, this keeps a name lookup that hangs from outlasting the timeout.
  if (const curl_easyoption* quick_exit = curl_easy_option_by_name("QUICK_EXIT")) {
    curl_easy_setopt(curl, quick_exit->id, 1L);
  }
}

std::string HubClient::file_url(const std::string& model, const std::string& revision,
                                const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, model, escaped(revision, ""),
                     escaped(file, "/"));
}

HubReply HubClient::head(const std::string& url, long timeout_seconds) {
  return follow(url, {.timeout_seconds = timeout_seconds});
}

HubReply HubClient::get(const std::string& url, uint64_t offset, uint64_t size,
                        const BodySink& sink) {
  return follow(url, {.sink = &sink, .offset = offset, .size = size});
}

HubReply HubClient::follow(std::string url, const Transfer& blank) {
  std::string commit;  // Only the hub knows it, and not the server that it sends us to.
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Transfer transfer = blank;
    perform(url, transfer);
    HubReply& reply = transfer.reply;
    if (!commit.empty()) reply.headers["x-repo-commit"] = commit;
    commit = reply.header("x-repo-commit");

    const char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (reply.status / 100 != 3 || !next) return reply;
    if (!blank.sink && reply.number("x-linked-size") && reply.headers.contains("x-linked-etag")) {
      reply.status = 200;
      return reply;
    }
    url = next;
    if (origin_of(url).empty()) return {.failure = "a redirect to something other than HTTP"};
  }
  return {.failure = "too many redirects"};
}

void HubClient::perform(const std::string& url, Transfer& transfer) {
  CURL* curl = transfer.curl = curl_.get();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (!settings_.token.empty() && origin_of(url) == origin_of(settings_.endpoint)) {
    curl_slist_append(headers.get(), ("Authorization: Bearer " + settings_.token).c_str());
  }
  const std::string range = fmt::format("{}-", transfer.offset);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, transfer.sink ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_RANGE, transfer.offset > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, transfer.timeout_seconds);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);

  const CURLcode code = curl_easy_perform(curl);
  if (transfer.thrown) std::rethrow_exception(transfer.thrown);
  HubReply& reply = transfer.reply;
  if (code != CURLE_OK) {
    reply = {.failure = transfer.misfit ? "the reply is not the part of the file that was asked for"
                                        : curl_easy_strerror(code),
             .transient = is_transient(code)};
    return;
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  judge(reply);
}

bool Backoff::wait(const HubReply& reply, std::string_view file) {
  constexpr int kMaxRetries = 5;
  constexpr double kFirstSeconds = 0.25;
  if (!reply.transient || tries_ == kMaxRetries) return false;
  const auto asked = static_cast<double>(seconds_to_wait(reply).value_or(0));
  const double seconds = std::max(asked, kFirstSeconds * (1 << tries_++));
  log_.warn("fetching {}: {}; trying again in {} s", file, reply.failure, seconds);
  // In naps, since a thread that gets no CPU time is taken to hang.
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  while (std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return true;
}

}  // namespace lockstep
