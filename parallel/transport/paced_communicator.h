#pragma once

#include <memory>

#include "parallel/transport/communicator.h"

namespace lockstep {

/// Makes a device's communicator safe for ranks that are threads of one process.
///
/// Such ranks share the driver, where allocating, freeing or loading a kernel can wait for a
/// running kernel and meanwhile hold up other threads. If that kernel is a collective which one of
/// them has yet to launch, all wait for ever. So ranks meet on `host` before and after each launch
/// of one, and do nothing else between. They never wait for the device.
std::unique_ptr<Communicator> make_paced_communicator(std::unique_ptr<Communicator> device,
                                                      Communicator& host);

}  // namespace lockstep
