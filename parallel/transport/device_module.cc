#include "parallel/transport/device_module.h"

#include <algorithm>
#include <thread>

#include "core/fail.h"
#include "parallel/transport/agreement.h"

namespace lockstep {

// NCCL tells no rank that another has failed, so they compare notes on the host while they wait.
void join(DeviceCommunicator& devices, Communicator& host, std::chrono::duration<double> timeout) {
  std::string address;
  together(host, [&] { address = host.rank() == 0 ? devices.make_address() : ""; });
  broadcast_text(host, address);
  together(host, [&] { devices.begin_joining(address); });
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    bool joined = false;
    together(host, [&] { joined = devices.has_joined(); });
    if (std::ranges::min(all_gather(host, joined)) != 0) return;
    if (std::ranges::max(all_gather(host, std::chrono::steady_clock::now() - start > timeout))) {
      throw AgreedError(
          ErrorCode::failed,
          fmt::format("NCCL has not connected the GPUs in {} s; NCCL_DEBUG=INFO shows where it "
                      "waits, and NCCL_SOCKET_IFNAME chooses its network",
                      timeout.count()));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace lockstep
