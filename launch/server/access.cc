#include "launch/server/access.h"

#include <arpa/inet.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/fail.h"
#include "core/fields.h"
#include "core/utf8_bytes.h"
#include "launch/openai/reply.h"

namespace lockstep {
namespace {

using openai::Refusal;

/// Takes as long wherever the first difference is, so that timing tells nothing of the key.
bool matches(std::string_view given, std::string_view key) {
  unsigned difference = given.size() != key.size();
  for (size_t i = 0; i < given.size() && !key.empty(); ++i) {
    difference |= static_cast<unsigned char>(given[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  const bool is_bearer = utf8::lower_ascii(authorization.substr(0, kScheme.size())) == kScheme;
  return is_bearer ? authorization.substr(kScheme.size()) : std::string_view();
}

/// As a browser writes it.
std::string checked_origin(std::string origin) {
  if (origin.ends_with('/')) origin.pop_back();
  origin = utf8::lower_ascii(origin);
  const size_t scheme = origin.find("://");
  const bool whole =
      scheme != std::string::npos && origin.find_first_of("/*, ", scheme + 3) == std::string::npos;
  if (!whole && origin != "*" && origin != "null") {
    reject(
        "--allowed-origins has {}; give each origin whole, such as https://example.com:8443, or *",
        describe(origin));
  }
  return origin;
}

/// A page under a name is not trusted, since whoever owns the name can point it at this server.
bool is_own_page(const HttpRequest& request) {
  if (request.origin != fmt::format("{}://{}", request.scheme, request.host)) return false;
  const std::string name = request.host.substr(0, request.host.find(':'));
  in_addr address{};
  return name == "localhost" || name.starts_with('[') ||
         inet_pton(AF_INET, name.c_str(), &address) == 1;
}

}  // namespace

Access::Access(std::vector<std::string> keys, const std::vector<std::string>& origins,
               std::optional<std::string> admin_key)
    : keys_(std::move(keys)), admin_key_(std::move(admin_key)) {
  const std::string flag = "--allowed-origins";
  for (const std::string& given : origins) {
    const Json flags = {{flag, given.starts_with('[') ? parse_json(given, flag) : Json(given)}};
    for (std::string& origin : Fields(flags).texts(flag)) {
      origins_.push_back(checked_origin(std::move(origin)));
    }
  }
}

std::optional<size_t> Access::key_of(const HttpRequest& request) const {
  std::optional<size_t> found;
  for (size_t index = 0; index < keys_.size(); ++index) {
    if (matches(bearer_token(request.authorization), keys_[index]) ||
        matches(request.api_key, keys_[index]))
      found = index;
  }
  return found;
}

std::optional<size_t> Access::check_key(const HttpRequest& request) const {
  const std::optional<size_t> key = key_of(request);
  if (key || keys_.empty()) return key;
  throw Refusal(
      401, "invalid_api_key",
      fmt::format("the API key is {}; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                  bearer_token(request.authorization).empty() && request.api_key.empty()
                      ? "missing"
                      : "wrong"));
}

void Access::check_admin_key(const HttpRequest& request) const {
  if (admin_key_ && matches(bearer_token(request.authorization), *admin_key_)) return;
  throw Refusal(401, "invalid_admin_key",
                "this route needs the --admin-key; send it as `Authorization: Bearer KEY`");
}

bool Access::allows(const std::string& origin) const {
  return std::ranges::any_of(origins_, [&](auto& each) { return each == "*" || each == origin; });
}

void Access::check_origin(const HttpRequest& request) const {
  if (request.origin.empty() || allows(request.origin) || is_own_page(request) || key_of(request)) {
    return;
  }
  throw Refusal(403, "origin_not_allowed",
                fmt::format("a page of {} may not use this server; name it in --allowed-origins",
                            describe(request.origin)));
}

std::string Access::cors_headers(const HttpRequest& request) const {
  if (request.origin.empty() || !allows(request.origin)) return {};
  std::string headers = fmt::format(
      "Access-Control-Allow-Origin: {}\r\nVary: Origin\r\n"
      "Access-Control-Expose-Headers: X-Request-Id, Retry-After\r\n",
      request.origin);
  if (request.method != "OPTIONS") return headers;
  return headers +
         fmt::format(
             "Access-Control-Allow-Methods: GET, POST, DELETE\r\nAccess-Control-Max-Age: 600\r\n"
             "Access-Control-Allow-Headers: {}\r\n",
             request.preflight_headers);
}

}  // namespace lockstep
