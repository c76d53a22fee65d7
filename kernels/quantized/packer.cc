#include "kernels/quantized/packer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/quantized/quantizer.h"

namespace lockstep::quantized {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void write_scales(const float (&scales)[kPanel], ScaleType type, std::byte* to) {
  if (type == ScaleType::e8m0) {
    for (const float scale : scales) *to++ = std::byte(std::bit_cast<uint32_t>(scale) >> 23);
    return;
  }
  const DType held = type == ScaleType::float32    ? DType::float32
                     : type == ScaleType::float16  ? DType::float16
                     : type == ScaleType::bfloat16 ? DType::bfloat16
                                                   : DType::fp8_e4m3;
  convert(scales, DType::float32, to, held, kPanel);
}

/// One panel of a stored form, on its way from the source to its blocks.
class StoredPanel {
 public:
  explicit StoredPanel(const MatrixSource& source)
      : source_(source),
        layout_(source),
        groups_(source.groups()),
        codes_(size_t{kPanel} * source.inputs + kGroup),
        scales_(size_t{kPanel} * groups_.count),
        zeros_(scales_.size()) {}

  void read(int panel) {
    const int rows = std::min(kPanel, source_.outputs - panel * kPanel);
    source_.read_codes(panel * kPanel, rows,
                       {codes_.data(), scales_.data(), zeros_.data(), row_scales_});
    std::fill(codes_.begin() + int64_t{rows} * source_.inputs, codes_.end(), 0);
    std::fill(scales_.begin() + rows * groups_.count, scales_.end(), 0.0F);
    std::fill(row_scales_ + rows, row_scales_ + kPanel, 0.0F);
    for (int row = 0; row < rows; ++row) check_row(row);
  }

  void write(std::byte* panel) const {
    std::memcpy(panel, row_scales_, layout_.lead_bytes);
    for (int block = 0; block < layout_.blocks; ++block) {
      const Range span = layout_.span_of(block);
      if (block == 0 || layout_.header_at(block) != layout_.header_at(block - 1))
        write_header(span, panel + layout_.header_at(block));
      std::byte* codes = panel + layout_.codes_at(block);
      code_bits(layout_.form.codes) == 8 ? write_codes<8>(span, codes)
                                         : write_codes<4>(span, codes);
    }
  }

 private:
  void check_row(int row) {
    float* scales = &scales_[row * groups_.count];
    const uint8_t* codes = &codes_[int64_t{row} * source_.inputs];
    uint8_t largest = 0;
    for (int i = 0, end = layout_.form.codes == Quantization::fp8 ? source_.inputs : 0; i < end;
         ++i)
      largest = std::max<uint8_t>(largest, codes[i] & 0x7f);
    for (int i = 0; layout_.form.codes == Quantization::fp8 && i < groups_.count; ++i) {
      if (std::abs(scales[i]) < 256 || std::isnan(scales[i])) continue;
      reject("FP8 weights have the scale {}, and the limit is 256; is it stored as its inverse?",
             scales[i]);
    }
    if (largest == 0x7f) std::fill_n(scales, groups_.count, kNan);
    if (layout_.lead_bytes > 0 &&
        std::any_of(scales, scales + groups_.count, [](float scale) { return std::isnan(scale); }))
      row_scales_[row] = kNan;
  }

  void write_header(Range span, std::byte* to) const {
    const int input = source_.first_input + span.first;
    const int first = input / layout_.form.group - groups_.first;
    for (int half = 0; half < layout_.halves; ++half, to += layout_.scale_bytes) {
      float scales[kPanel] = {};
      for (int row = 0; row < kPanel && span.count > half * kGroup / 2; ++row)
        scales[row] = scales_[row * groups_.count + first + half];
      write_scales(scales, layout_.form.scales, to);
    }
    for (int row = 0; row < kPanel && layout_.form.zeros; ++row)
      to[row] = std::byte{span.count > 0 ? zeros_[row * groups_.count + first] : uint8_t{0}};
  }

  template <int kBits>
  void write_codes(Range span, std::byte* to) const {
    uint8_t bytes[kGroup] = {};
    std::fill_n(bytes, span.count, 0xff);
    const auto kept = std::bit_cast<std::array<uint32_t, kGroup / 4>>(bytes);
    uint32_t words[Codes<kBits>::kWords][kPanel];
    for (int row = 0; row < kPanel; ++row) {
      uint32_t quads[kGroup / 4];
      std::memcpy(quads, &codes_[int64_t{row} * source_.inputs + span.first], kGroup);
      for (int w = 0; w < Codes<kBits>::kWords; ++w) {
        if constexpr (kBits == 8) {
          words[w][row] = quads[w] & kept[w];
        } else {
          words[w][row] = (quads[2 * w] & kept[2 * w]) | (quads[2 * w + 1] & kept[2 * w + 1]) << 4;
        }
      }
    }
    std::memcpy(to, words, sizeof(words));
  }

  const MatrixSource& source_;
  Layout layout_;
  Range groups_;
  std::vector<uint8_t> codes_;  ///< With room for a whole block after the last input.
  std::vector<float> scales_;
  std::vector<uint8_t> zeros_;
  float row_scales_[kPanel] = {};
};

}  // namespace

void pack_panels(const MatrixSource& source, DType type, int first_panel, int count,
                 std::byte* to) {
  if (!source.form.is_stored()) return quantize(source, type, first_panel, count, to);
  const size_t bytes = Layout(source).panel_bytes;
  StoredPanel panel(source);
  for (int i = 0; i < count; ++i) {
    panel.read(first_panel + i);
    panel.write(to + i * bytes);
  }
}

}  // namespace lockstep::quantized
