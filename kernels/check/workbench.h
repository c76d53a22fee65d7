#pragma once

#include <cstddef>
#include <limits>
#include <vector>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

/// What a blank element reads as, in any floating-point type.
inline constexpr double kBlank = std::numeric_limits<double>::quiet_NaN();

/// The tensors of one check, in a back end's memory, with guard bytes round each.
class Workbench {
 public:
  explicit Workbench(Backend& backend) : backend_(backend) {}
  Workbench(const Workbench&) = delete;
  Workbench& operator=(const Workbench&) = delete;
  ~Workbench();

  /// Memory with every bit set. `lead` bytes before it are allocated too, and never touched.
  std::byte* blank(size_t bytes, size_t lead = 0);
  /// A matrix whose rows lie `gap` blank elements apart. With no values it is blank throughout.
  Rows rows(const Values& values, DType type, int count, int width, int gap = 0);
  void* put(const Values& values, DType type);
  const float* floats(const Values& values) {
    return static_cast<float*>(put(values, DType::float32));
  }
  template <typename T>
  T* put(const std::vector<T>& items) {
    std::byte* device = blank(items.size() * sizeof(T));
    write(items.data(), device, items.size() * sizeof(T));
    return reinterpret_cast<T*>(device);
  }
  void write(const void* host, void* device, size_t bytes);

  /// Each of these waits for the back end's queue.
  Values get(const Rows& rows);
  Values get(const void* device, DType type, size_t count);
  template <typename T>
  std::vector<T> get(const T* device, size_t count) {
    std::vector<T> items(count);
    read(device, items.data(), count * sizeof(T));
    return items;
  }

  /// Fails `result` if a guard, or a gap between rows that were read back, has been written.
  void check_guards(CheckResult& result);

 private:
  struct Allocation {
    Buffer buffer;
    std::byte* data;
    size_t bytes;
  };

  void read(const void* device, void* host, size_t bytes);
  /// Staging memory that is not used again before the next `wait`.
  std::byte* stage(size_t bytes);
  void wait();

  Backend& backend_;
  std::vector<Allocation> allocations_;
  Buffer staging_;  ///< One for all copies, since pinning memory for a GPU takes long.
  size_t staging_bytes_ = 0;
  size_t staged_bytes_ = 0;
  bool gaps_blank_ = true;
};

}  // namespace lockstep
