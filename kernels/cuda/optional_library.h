#pragma once

// The emulator has a twin of this header.

#include <dlfcn.h>

namespace lockstep::cuda {

/// A function of a library that the module works without, or null. The library stays loaded.
inline void* find_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

}  // namespace lockstep::cuda
