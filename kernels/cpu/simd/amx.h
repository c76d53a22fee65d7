#pragma once

// Intel's eight tile registers. As assembly they need no build of their own. Use them only with
// `Context::has_amx`.

#include <cstddef>
#include <cstdint>

namespace lockstep::cpu::amx {

inline constexpr int kMostRows = 16;
inline constexpr size_t kRowBytes = 64;
/// Weights and sums are in memory as rows of 32 words, which fill two tiles side by side.
inline constexpr size_t kPanelPitch = 2 * kRowBytes;

// Two tiles of inputs, in registers 4 and 5, times two of weights make four of sums. Those of input
// tile i and weight tile w are in `kSums + 2 * i + w`.
inline constexpr int kSums = 0;
inline constexpr int kWeights = 6;

/// Shapes this thread's registers while it lives. Releasing them keeps context switches cheap.
class Registers {
 public:
  /// Tiles of inputs and of sums get this many rows.
  explicit Registers(int rows) {
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t bytes[16] = {};
      uint8_t rows[16] = {};
    } shapes;
    for (int tile = 0; tile < kWeights + 2; ++tile) {
      shapes.bytes[tile] = kRowBytes;
      shapes.rows[tile] = tile < kWeights ? rows : kMostRows;
    }
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
  ~Registers() { asm volatile("tilerelease"); }
};

template <int kTile>
[[gnu::always_inline]] inline void load(const void* from, size_t pitch) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
}

/// For rows that should not push others out of the first-level cache.
template <int kTile>
[[gnu::always_inline]] inline void load_once(const void* from, size_t pitch) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTile) : "memory");
}

template <int kHalf>
[[gnu::always_inline]] inline void load_weights(const void* from) {
  load<kWeights + kHalf>(static_cast<const std::byte*>(from) + kHalf * kRowBytes, kPanelPitch);
}

/// Adds products of bfloat16 pairs to float32 sums. Subnormal numbers count as zero.
template <int kSum, int kInput, int kWeight = kWeights + kSum % 2>
[[gnu::always_inline]] inline void add_pair_products() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSum), "i"(kInput), "i"(kWeight));
}

template <int kTile>
[[gnu::always_inline]] inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
[[gnu::always_inline]] inline void store(void* to, size_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(pitch), "i"(kTile) : "memory");
}

// These take both tiles of one input tile's sums.

template <int kInput>
[[gnu::always_inline]] inline void zero_sums() {
  zero<kSums + 2 * kInput>();
  zero<kSums + 2 * kInput + 1>();
}

template <int kInput>
[[gnu::always_inline]] inline void load_sums(const void* from) {
  load<kSums + 2 * kInput>(from, kPanelPitch);
  load<kSums + 2 * kInput + 1>(static_cast<const std::byte*>(from) + kRowBytes, kPanelPitch);
}

template <int kInput>
[[gnu::always_inline]] inline void store_sums(void* to) {
  store<kSums + 2 * kInput>(to, kPanelPitch);
  store<kSums + 2 * kInput + 1>(static_cast<std::byte*>(to) + kRowBytes, kPanelPitch);
}

}  // namespace lockstep::cpu::amx
