#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "parallel/weights/module_reader.h"

namespace lockstep {
namespace {

/// Each row is a window into a ring of codes, whose values have a mean of 0.
std::vector<uint8_t> make_ring(Quantization codes) {
  std::mt19937 random(0);
  std::vector<uint8_t> ring(kRandomRingSize);
  for (uint8_t& code : ring) {
    const auto draw = static_cast<uint32_t>(random());
    if (codes == Quantization::int8) code = 1 + draw % 255;
    if (codes == Quantization::int4) code = 1 + draw % 15;
    if (codes == Quantization::fp4) code = draw % 16;
    // From 8 to 120, of either sign.
    if (codes == Quantization::fp8) code = (draw & 0x80) | (0x50 + draw % 32);
  }
  return ring;
}

const std::vector<uint8_t>& ring_of(Quantization codes) {
  using enum Quantization;
  static const std::array kRings = {make_ring(int8), make_ring(int4), make_ring(fp8),
                                    make_ring(fp4)};
  return kRings[codes == int8 ? 0 : codes == int4 ? 1 : codes == fp8 ? 2 : 3];
}

}  // namespace

ModuleReader random_codes(const std::string& name, WeightForm form) {
  const bool bytes = form.codes == Quantization::int8 || form.codes == Quantization::fp8;
  const float size = bytes ? 0x1p-12F : 0x1p-8F;
  ModuleReader reader{.form = form};
  reader.read_codes = [=, ring = std::as_bytes(std::span(ring_of(form.codes)))](
                          Range rows, Range inputs, CodedRows to) {
    const bool has_row_scales = form.scales == ScaleType::e4m3;
    const Range groups = groups_of(inputs, form.group);
    for (int row = rows.first; row < rows.end(); ++row, to.codes += inputs.count) {
      const uint64_t hash = XXH3_64bits_withSeed(name.data(), name.size(), row);
      copy_from_ring(ring, hash % kRandomRingSize + inputs.first, inputs.count, to.codes);
      for (int group = groups.first; group < groups.end(); ++group) {
        // Powers of two, which every type of scale holds.
        const auto draw = static_cast<int>(hash >> group % 62 & 3);
        *to.scales++ = (has_row_scales ? 1 : size) * (draw == 0 ? 2.0F : 1.0F);
        if (form.zeros) *to.zeros++ = (bytes ? 128 : 8) + (draw == 1) - (draw == 2);
      }
      if (has_row_scales) *to.row_scales++ = size;
    }
  };
  return reader;
}

}  // namespace lockstep
