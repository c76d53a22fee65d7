#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/server/http.h"

namespace lockstep {

/// Who may use a server: the holders of its keys, and which web pages.
class Access {
 public:
  /// With no keys, every client is let in. Each of `origins` is one, or a JSON list as in vLLM.
  Access(std::vector<std::string> keys, const std::vector<std::string>& origins,
         std::optional<std::string> admin_key);

  /// Which key the request has. Nothing if there are none, and a 401 if it has none of them.
  std::optional<size_t> check_key(const HttpRequest& request) const;
  bool has_admin_key() const { return admin_key_.has_value(); }
  /// Throws a 401 unless the request has it.
  void check_admin_key(const HttpRequest& request) const;
  /// Throws a 403 for a request that any web page could have had a browser send.
  void check_origin(const HttpRequest& request) const;
  /// What lets a page of an allowed origin read the reply. Empty for any other request.
  std::string cors_headers(const HttpRequest& request) const;

 private:
  std::optional<size_t> key_of(const HttpRequest& request) const;
  bool allows(const std::string& origin) const;

  std::vector<std::string> keys_;
  std::optional<std::string> admin_key_;
  std::vector<std::string> origins_;
};

}  // namespace lockstep
