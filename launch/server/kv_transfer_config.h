#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// What `--kv-transfer-config` asks of a server.
struct KvTransferConfig {
  struct Peer {
    std::string url;      ///< With no closing slash.
    std::string address;  ///< Its host and port.
  };

  bool produces = false;
  bool consumes = false;
  std::string engine_id;
  std::vector<Peer> peers;
  double lease_seconds = 30;
  double timeout_seconds = 10;
  uint64_t buffer_bytes = uint64_t{4} << 30;
  bool recomputes = true;  ///< Otherwise a failed transfer fails its request.
  /// An offloading connector sets only this, which stands for `--kv-offloading-size`.
  double offloading_size = 0;

  // From the server's other flags.
  std::vector<std::string> api_keys;
  std::string metrics_prefix;
};

KvTransferConfig parse_kv_transfer_config(std::string_view json);

/// `host:port`, from what follows a URL's scheme.
std::string address_of(std::string_view authority, bool secure);

}  // namespace lockstep
