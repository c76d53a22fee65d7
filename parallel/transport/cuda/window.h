#pragma once

#include <nccl.h>

#include <cstddef>

namespace lockstep::cuda {

/// Memory that every rank registers with NCCL as one symmetric window. NCCL then sums it with
/// kernels that read the peers' copies directly.
class Window {
 public:
  /// Whether the loaded NCCL, of this version, has them.
  static bool exists(int version);

  explicit Window(int device) : device_(device) {}
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  ncclResult_t allocate(size_t bytes);
  std::byte* data() const { return static_cast<std::byte*>(data_); }

  /// Whether the address is in the window, and that is not yet registered.
  bool awaits(const void* address) const;
  /// Registers it. All ranks call this together, and not while a graph is recorded.
  ncclResult_t enter(ncclComm_t comm);
  void leave(ncclComm_t comm);
  /// Its communicator has been aborted.
  void forget();

 private:
  int device_;
  void* data_ = nullptr;
  size_t bytes_ = 0;
  bool entered_ = false;
  void* handle_ = nullptr;  ///< Stays null where the GPUs cannot reach each other's memory.
};

}  // namespace lockstep::cuda
