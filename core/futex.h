#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <ctime>

namespace lockstep {

/// Sleeps on a word, or wakes its sleepers. Unlike `std::atomic::wait`, it can time out and can
/// join processes. A sleep may end for no reason, so check the condition again.
inline void futex(std::atomic<uint32_t>& word, int operation, uint32_t value,
                  const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace lockstep
