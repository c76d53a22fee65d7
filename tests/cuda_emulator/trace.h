#pragma once

// With `LOCKSTEP_EMULATOR_TRACE=FILE`, each library call and each piece of a device's work adds a
// line of JSON to that file. tests/bench/cuda_counts.py reads it.

#include <cstddef>
#include <string_view>

namespace lockstep::emulator {

bool tracing();

/// A call that succeeded on this thread.
void trace_call(std::string_view name);

/// Work that a device has done. `more` is further members of the object, each after a comma.
void trace_work(int device, std::string_view kind, size_t bytes, std::string_view more = "");

}  // namespace lockstep::emulator
