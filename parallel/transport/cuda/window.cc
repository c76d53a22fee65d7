#include "parallel/transport/cuda/window.h"

#include <cstdint>

#include "core/arithmetic.h"
#include "kernels/cuda/optional_library.h"

namespace lockstep::cuda {
namespace {

// The functions are looked up by name, since the module builds and runs with a NCCL from before
// them.
using Register = ncclResult_t(ncclComm_t comm, void* data, size_t bytes, void** window, int flags);
using Deregister = ncclResult_t(ncclComm_t comm, void* window);
constexpr int kSymmetric = 1;
constexpr size_t kAlignment = 4096;

template <typename Function>
Function* find(const char* name) {
  return reinterpret_cast<Function*>(find_function("libnccl.so.2", name));
}

}  // namespace

bool Window::exists(int version) {
  return version >= NCCL_VERSION(2, 27, 0) && find<Register>("ncclCommWindowRegister") != nullptr;
}

Window::~Window() {
  cudaSetDevice(device_);
  if (data_ != nullptr) find<ncclResult_t(void*)>("ncclMemFree")(data_);
}

ncclResult_t Window::allocate(size_t bytes) {
  bytes_ = round_up(bytes, kAlignment);
  return find<ncclResult_t(void**, size_t)>("ncclMemAlloc")(&data_, bytes_);
}

bool Window::awaits(const void* address) const {
  return !entered_ &&
         reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data_) < bytes_;
}

ncclResult_t Window::enter(ncclComm_t comm) {
  entered_ = true;
  return find<Register>("ncclCommWindowRegister")(comm, data_, bytes_, &handle_, kSymmetric);
}

void Window::leave(ncclComm_t comm) {
  if (handle_ != nullptr) find<Deregister>("ncclCommWindowDeregister")(comm, handle_);
  forget();
}

void Window::forget() {
  entered_ = false;
  handle_ = nullptr;
}

}  // namespace lockstep::cuda
