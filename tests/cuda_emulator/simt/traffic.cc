#include "tests/cuda_emulator/simt/traffic.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace lockstep::emulator {

void Traffic::note(const void* address, size_t bytes, Access kind) {
  auto at = reinterpret_cast<uintptr_t>(address);
  for (const uintptr_t end = at + bytes; at < end;) {
    const size_t count = std::min(end - at, kSectorBytes - at % kSectorBytes);
    const auto used = static_cast<uint32_t>(((uint64_t{1} << count) - 1) << at % kSectorBytes);
    Sector& sector = sectors_[kind == Access::read ? 0 : 1][at / kSectorBytes];
    if (std::exchange(sector.stretch, stretch_) != stretch_) moved_bytes_ += kSectorBytes;
    least_bytes_ += std::popcount(used & ~sector.used_bytes);
    sector.used_bytes |= used;
    at += count;
  }
}

}  // namespace lockstep::emulator
