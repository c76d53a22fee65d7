#pragma once

#include <cstddef>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace lockstep {

/// Copies bytes that another core is about to read. `to` is aligned to a cache line.
///
/// A plain store must first take its line back from the last reader, and the reader then fetches it
/// from this core. Between chiplets that is several times slower than going through memory.
inline void copy_for_other_core(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __SSE2__
  // A shorter copy would mostly wait for memory's latency.
  constexpr size_t kLeastBytes = size_t{8} << 10;
  if (bytes >= kLeastBytes) {
    for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace lockstep
