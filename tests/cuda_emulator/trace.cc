#include "tests/cuda_emulator/trace.h"

#include <cstdio>
#include <cstdlib>

#include "tests/cuda_emulator/device/device.h"
#include "tests/cuda_emulator/failure.h"

namespace lockstep::emulator {
namespace {

/// Never closed, since streams may still be running when the process exits.
std::FILE* trace_file() {
  static std::FILE* const file = []() -> std::FILE* {
    const char* path = std::getenv("LOCKSTEP_EMULATOR_TRACE");
    if (path == nullptr) return nullptr;
    std::FILE* opened = std::fopen(path, "a");
    if (opened == nullptr) {
      report(path, "the trace cannot be written");
    } else {
      std::setvbuf(opened, nullptr, _IOLBF, BUFSIZ);
    }
    return opened;
  }();
  return file;
}

}  // namespace

bool tracing() { return trace_file() != nullptr; }

void trace_call(std::string_view name) {
  if (!tracing()) return;
  fmt::print(trace_file(), "{{\"device\": {}, \"call\": \"{}\"}}\n", Device::current_ordinal(),
             name);
}

void trace_work(int device, std::string_view kind, size_t bytes, std::string_view more) {
  if (!tracing()) return;
  fmt::print(trace_file(), "{{\"device\": {}, \"kind\": \"{}\", \"bytes\": {}{}}}\n", device, kind,
             bytes, more);
}

}  // namespace lockstep::emulator
