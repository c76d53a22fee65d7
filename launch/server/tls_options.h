#pragma once

#include <optional>
#include <string>

namespace lockstep {

/// Each field is the `--ssl-` flag of its name. The files are PEM.
struct TlsOptions {
  std::optional<std::string> certfile;  ///< Without it, the server speaks plain HTTP.
  std::optional<std::string> keyfile;   ///< Without it, the key is in `certfile`.
  std::optional<std::string> ca_certs;
  int cert_reqs = 0;  ///< 1 checks a client's certificate if it has one, and 2 requires one.
  std::optional<std::string> ciphers;
};

}  // namespace lockstep
