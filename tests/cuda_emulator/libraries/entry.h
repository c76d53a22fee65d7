#pragma once

#include <driver_types.h>

#include <source_location>
#include <string_view>

#include "tests/cuda_emulator/device/device.h"
#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/trace.h"

namespace lockstep::emulator {

/// Runs the body of a library function and turns what it throws into a status. A failure of the
/// runtime underneath becomes `on_cuda_error`.
template <typename Status, typename Body>
Status library_call(std::source_location site, Status on_cuda_error, Body body) {
  std::string_view name = site.function_name();
  name = name.substr(0, name.find('('));
  name = name.substr(name.rfind(' ') + 1);
  try {
    body();
    trace_call(name);
    return Status{};
  } catch (const std::exception& error) {
    report(name, error.what());
    const auto* failure = dynamic_cast<const Failure<Status>*>(&error);
    return failure != nullptr ? failure->status() : on_cuda_error;
  }
}

/// What `cudaGetLastError` will return on this thread.
inline thread_local cudaError_t last_runtime_error = cudaSuccess;

/// For the few functions of the runtime that need no context.
template <typename Body>
cudaError_t bare_call(Body body, std::source_location site = std::source_location::current()) {
  const cudaError_t status = library_call(site, cudaErrorUnknown, body);
  if (status != cudaSuccess && status != cudaErrorNotReady) last_runtime_error = status;
  return status;
}

/// On a thread with no context this makes one on device 0, whichever device the call is about.
template <typename Body>
cudaError_t runtime_call(Body body, std::source_location site = std::source_location::current()) {
  const auto in_context = [&] {
    if (Device::context() == nullptr) Device::current().make_current();
    body();
  };
  return bare_call(in_context, site);
}

}  // namespace lockstep::emulator
