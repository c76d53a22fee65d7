// Every inner loop runs across a panel's rows, so it vectorises without reordering any sum.

#include "kernels/quantized/quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtype.h"

namespace lockstep::quantized {
namespace {

template <typename T>
using PerRow = std::array<T, kPanel>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// One group of each of a panel's rows.
struct Block {
  float at(int input, int row) const { return weights[input * kPanel + row]; }

  int count = 0;
  alignas(64) float weights[kGroup * kPanel];  ///< Those from input `count` on mean nothing.
  /// Zero lies between these. In a row that is not finite, they are NaN.
  alignas(64) PerRow<float> lowest;
  alignas(64) PerRow<float> highest;
};

/// A panel's rows as they were read, and a group's worth of zeros after them.
struct Staged {
  const std::byte* rows = nullptr;
  DType type = DType::float32;
  size_t pitch = 0;
};

float widen_float16(uint32_t bits) {
  const uint32_t magnitude = (bits & 0x7fff) << 13;
  const float value = std::bit_cast<float>(magnitude) * 0x1p112F;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value < 65536 ? value : kInfinity) |
                              (bits & 0x8000) << 16);
}

/// Puts the even elements before the odd ones, which rotates the bits of each index. As many rounds
/// as a side's index has bits therefore transpose a square.
void deal(const float* __restrict from, float* __restrict to) {
  constexpr int kHalf = kPanel * kGroup / 2;
  for (int i = 0; i < kHalf; ++i) {
    to[i] = from[2 * i];
    to[kHalf + i] = from[2 * i + 1];
  }
}

template <typename Stored, typename Widen>
void gather(const Staged& staged, Range span, const Widen& widen, Block& block) {
  static_assert(kGroup == 32 && kPanel == 32);
  alignas(64) float rows[kPanel * kGroup];
  for (int row = 0; row < kPanel; ++row) {
    const auto* from = reinterpret_cast<const Stored*>(staged.rows + row * staged.pitch);
    for (int i = 0; i < kGroup; ++i) rows[row * kGroup + i] = widen(from[span.first + i]);
  }
  deal(rows, block.weights);
  for (int round = 1; round < 5; round += 2) {
    deal(block.weights, rows);
    deal(rows, block.weights);
  }
}

void load(const Staged& staged, Range span, Block& block) {
  if (staged.type == DType::float32) {
    gather<float>(staged, span, std::identity(), block);
  } else if (staged.type == DType::float16) {
    gather<uint16_t>(staged, span, widen_float16, block);
  } else {
    gather<uint16_t>(
        staged, span, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); }, block);
  }
  PerRow<float> lowest = {};
  PerRow<float> highest = {};
  PerRow<float> poison = {};
  for (int i = 0; i < span.count; ++i) {
    for (int row = 0; row < kPanel; ++row) {
      const float weight = block.at(i, row);
      lowest[row] = weight < lowest[row] ? weight : lowest[row];
      highest[row] = weight > highest[row] ? weight : highest[row];
      poison[row] += weight * 0;
    }
  }
  block.count = span.count;
  for (int row = 0; row < kPanel; ++row) {
    block.lowest[row] = lowest[row] + poison[row];
    block.highest[row] = highest[row] + poison[row];
  }
}

/// The nearest whole number from 0 to `largest`. NaN gives either end.
int32_t nearest_code(float value, int32_t largest) {
  // Adding this leaves the rounded value in the low bits, and keeps the order of all others.
  constexpr float kRounder = 0x1.8p23F;
  constexpr auto kZero = std::bit_cast<int32_t>(kRounder);
  return std::min(std::max(std::bit_cast<int32_t>(value + kRounder), kZero), kZero + largest) -
         kZero;
}

/// The least scale that reaches the largest weight.
PerRow<uint32_t> choose_headers(Int8 /*format*/, const Block& block) {
  PerRow<uint32_t> headers;
  for (int row = 0; row < kPanel; ++row) {
    const float scale = std::max(-block.lowest[row], block.highest[row]) / 127;
    const uint32_t rounded_up = (std::bit_cast<uint32_t>(std::abs(scale)) + 0xffff) >> 16;
    headers[row] = std::isnan(scale) ? 0x7fc0 : rounded_up;
  }
  return headers;
}

/// Looks for the int4 headers with the least squared error. Large weights count for more, since a
/// model suffers most when those are clipped.
class Int4Search {
 public:
  explicit Int4Search(const Block& block) : block_(block) {
    least_error_.fill(kInfinity);
    for (int i = 0; i < block.count; ++i) {
      for (int row = 0; row < kPanel; ++row) {
        const float weight = block.at(i, row);
        importance_[i][row] = std::abs(weight) + (block.highest[row] - block.lowest[row]) / 4;
        total_[row] += importance_[i][row];
        weight_sum_[row] += importance_[i][row] * weight;
      }
    }
  }

  /// Tries the grid on which each row's range is `steps` long, and then the best fit to its codes.
  void start_from(float steps) {
    PerRow<uint32_t> headers;
    for (int row = 0; row < kPanel; ++row) {
      const float low = block_.lowest[row];
      const float high = block_.highest[row];
      headers[row] = header_near((high - low) / steps, (high + low) / 2);
    }
    attempt(fit(attempt(headers)));
  }

  PerRow<uint32_t> best() const {
    PerRow<uint32_t> headers;
    for (int row = 0; row < kPanel; ++row) {
      const float range = block_.highest[row] - block_.lowest[row];
      const uint32_t exact = range == 0 ? 0 : Int4::kScaleMask;
      headers[row] = range > 0 && least_error_[row] < kInfinity ? best_[row] : exact;
    }
    return headers;
  }

 private:
  static constexpr float kMiddleCode = 7.5F;

  /// Sums over a group, each term times its importance.
  struct Moments {
    PerRow<float> codes = {};
    PerRow<float> squares = {};
    PerRow<float> products = {};
  };

  static uint32_t header_near(float scale, float middle) {
    constexpr int32_t kLeast = std::bit_cast<int32_t>(Int4::scale_of(0));
    constexpr int32_t kLargest = std::bit_cast<int32_t>(Int4::scale_of(0xf7c0));
    constexpr int32_t kHalfStep = Int4::kZeroMask / 2 << Int4::kScaleShift;
    const int32_t above = std::clamp(std::bit_cast<int32_t>(scale), kLeast, kLargest) - kLeast;
    const uint32_t header = (above + kHalfStep) >> Int4::kScaleShift & Int4::kScaleMask;
    const float zero = kMiddleCode - middle / Int4::scale_of(header);
    return header | nearest_code(4 * zero, Int4::kZeroMask);
  }

  Moments attempt(const PerRow<uint32_t>& headers) {
    PerRow<float> inverse;
    PerRow<float> zero;
    for (int row = 0; row < kPanel; ++row) {
      inverse[row] = 1 / Int4::scale_of(headers[row]);
      zero[row] = Int4::zero_of(headers[row]);
    }
    Moments sums;
    PerRow<float> errors = {};
    for (int i = 0; i < block_.count; ++i) {
      for (int row = 0; row < kPanel; ++row) {
        const float place = block_.at(i, row) * inverse[row] + zero[row];
        const auto code = static_cast<float>(nearest_code(place, 15));
        const float counted = importance_[i][row] * code;
        errors[row] += importance_[i][row] * (place - code) * (place - code);
        sums.codes[row] += counted;
        sums.squares[row] += counted * code;
        sums.products[row] += counted * block_.at(i, row);
      }
    }
    for (int row = 0; row < kPanel; ++row) {
      const float error = errors[row] / (inverse[row] * inverse[row]);
      const uint32_t tried = headers[row];
      const uint32_t kept = best_[row];
      best_[row] = error < least_error_[row] ? tried : kept;
      least_error_[row] = error < least_error_[row] ? error : least_error_[row];
    }
    return sums;
  }

  /// The least-squares line from codes to weights.
  PerRow<uint32_t> fit(const Moments& sums) const {
    PerRow<uint32_t> headers;
    for (int row = 0; row < kPanel; ++row) {
      const float code = sums.codes[row] / total_[row];
      const float scale = (sums.products[row] - code * weight_sum_[row]) /
                          (sums.squares[row] - code * sums.codes[row]);
      const float middle = weight_sum_[row] / total_[row] + scale * (kMiddleCode - code);
      headers[row] = header_near(std::abs(scale), middle);
    }
    return headers;
  }

  alignas(64) PerRow<float> importance_[kGroup];
  PerRow<float> total_ = {};
  PerRow<float> weight_sum_ = {};
  PerRow<float> least_error_;
  PerRow<uint32_t> best_ = {};
  const Block& block_;
};

PerRow<uint32_t> choose_headers(Int4 /*format*/, const Block& block) {
  static constexpr std::array kSteps = {15.0F, 14.3F, 15.6F, 16.2F};
  Int4Search search(block);
#pragma GCC unroll 1
  for (const float steps : kSteps) search.start_from(steps);
  return search.best();
}

template <typename Format>
void encode(const Block& block, std::byte* to) {
  const PerRow<uint32_t> headers = choose_headers(Format{}, block);
  PerRow<uint16_t> narrow;
  PerRow<float> inverse;
  PerRow<float> zero;
  for (int row = 0; row < kPanel; ++row) {
    narrow[row] = headers[row];
    inverse[row] = 1 / std::max(Format::scale_of(headers[row]), std::numeric_limits<float>::min());
    zero[row] = Format::zero_of(headers[row]);
  }
  PerRow<uint32_t> words[Format::kWords] = {};
  for (int i = 0; i < block.count; ++i) {
    PerRow<uint32_t>& word = words[Format::word_of(i)];
    for (int row = 0; row < kPanel; ++row) {
      const float place = block.at(i, row) * inverse[row] + zero[row];
      const uint32_t code = nearest_code(place, (1 << Format::kBits) - 1);
      word[row] |= code << Format::shift_of(i);
    }
  }
  std::memcpy(to, narrow.data(), kHeaderBytes);
  std::memcpy(to + kHeaderBytes, words, sizeof(words));
}

[[gnu::flatten]] void encode_panel(const Layout& layout, const Staged& staged, std::byte* to) {
  Block block;
  for (int index = 0; index < layout.blocks; ++index, to += kHeaderBytes + layout.code_bytes) {
    load(staged, layout.span_of(index), block);
    with_format(layout.form.codes, [&]<typename Format>(Format) { encode<Format>(block, to); });
  }
}

using PanelEncoder = decltype(&encode_panel);

#if defined(__x86_64__)
[[gnu::flatten, gnu::target("avx2")]] void encode_with_avx2(const Layout& layout,
                                                            const Staged& staged, std::byte* to) {
  encode_panel(layout, staged, to);
}

[[gnu::flatten, gnu::target("avx512bw")]] void encode_with_avx512(const Layout& layout,
                                                                  const Staged& staged,
                                                                  std::byte* to) {
  encode_panel(layout, staged, to);
}

PanelEncoder fastest_encoder() {
  if (__builtin_cpu_supports("avx512bw")) return encode_with_avx512;
  return __builtin_cpu_supports("avx2") ? encode_with_avx2 : encode_panel;
}
#else
PanelEncoder fastest_encoder() { return encode_panel; }
#endif

}  // namespace

void quantize(const MatrixSource& source, DType type, int first_panel, int count, std::byte* to) {
  const Layout layout(source);
  const size_t pitch = source.inputs * size_of(type);
  const size_t bytes = kPanel * pitch + kGroup * size_of(type);
  const auto rows = std::make_unique_for_overwrite<std::byte[]>(bytes);
  for (int panel = first_panel; panel < first_panel + count; ++panel) {
    const int present = std::min(kPanel, source.outputs - panel * kPanel);
    source.read(panel * kPanel, present, rows.get());
    std::fill(rows.get() + present * pitch, rows.get() + bytes, std::byte{0});
    fastest_encoder()(layout, {rows.get(), type, pitch}, to);
    to += layout.panel_bytes;
  }
}

}  // namespace lockstep::quantized
