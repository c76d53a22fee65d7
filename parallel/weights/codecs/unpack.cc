#include "parallel/weights/codecs/unpack.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <vector>

namespace lockstep::codecs {
namespace {

/// A rectangle in memory of its own, which is not cleared first.
template <typename T>
std::unique_ptr<T[]> read_rectangle(const Plane& plane, Range rows, Range columns) {
  auto data =
      std::make_unique_for_overwrite<T[]>(plane.element * rows.count * columns.count / sizeof(T));
  plane.read(rows, columns, data.get());
  return data;
}

/// Codes from number `first` of those that `bytes` holds.
void split_nibbles(const uint8_t* __restrict bytes, int first, int count, uint8_t* __restrict to) {
  bytes += first / 2;
  if (first % 2 != 0) {
    *to++ = *bytes++ >> 4;
    --count;
  }
  for (int i = 0; i < count / 2; ++i) {
    to[2 * i] = bytes[i] & 15;
    to[2 * i + 1] = bytes[i] >> 4;
  }
  if (count % 2 != 0) to[count - 1] = bytes[count / 2] & 15;
}

void widen_scales(const uint8_t* from, std::string_view type, size_t count, float* to) {
  if (type == "U8" || type == "F8_E8M0") {
    static const auto kPowers = [] {
      std::array<float, 256> powers{};
      for (int code = 0; code < 255; ++code) powers[code] = std::ldexp(1.0F, code - 127);
      powers[255] = std::numeric_limits<float>::quiet_NaN();
      return powers;
    }();
    std::transform(from, from + count, to, [](uint8_t code) { return kPowers[code]; });
    return;
  }
  const DType stored = type == "F32"    ? DType::float32
                       : type == "F16"  ? DType::float16
                       : type == "BF16" ? DType::bfloat16
                                        : DType::fp8_e4m3;
  convert(from, stored, to, DType::float32, count);
}

}  // namespace

void unpack_along(const Plane& plane, int bits, Range rows, Range columns, uint8_t* to) {
  const int each = static_cast<int>(plane.element) * 8 / bits;
  if (each == 1) return plane.read(rows, columns, to);
  const Range elements = groups_of(columns, each);
  const auto packed = read_rectangle<uint8_t>(plane, rows, elements);
  const int skipped = columns.first - elements.first * each;
  for (int row = 0; row < rows.count; ++row, to += columns.count) {
    const uint8_t* from = &packed[plane.element * row * elements.count];
    if (bits == 4) {
      split_nibbles(from, skipped, columns.count, to);
    } else {
      std::memcpy(to, from + skipped, columns.count);
    }
  }
}

void unpack_across(const Plane& plane, const WordOrder& order, Range rows, Range columns,
                   uint8_t* to) {
  const int each = 32 / order.bits;
  const uint32_t mask = (1U << order.bits) - 1;
  const uint32_t added = order.added;
  const Range word_rows = groups_of(rows, each);
  const auto words = read_rectangle<uint32_t>(plane, word_rows, columns);
  for (int row = rows.first; row < rows.end(); ++row, to += columns.count) {
    const uint32_t* from = &words[size_t{1} * (row / each - word_rows.first) * columns.count];
    const int shift = order.places[row % each] * order.bits;
    std::transform(from, from + columns.count, to,
                   [=](uint32_t word) { return (word + added) >> shift & mask; });
  }
}

void read_scales(const Plane& plane, int block_rows, Range rows, Range groups, float* to) {
  const Range blocks = groups_of(rows, block_rows);
  const auto stored = read_rectangle<uint8_t>(plane, blocks, groups);
  for (int row = rows.first; row < rows.end(); ++row, to += groups.count) {
    widen_scales(&stored[plane.element * (row / block_rows - blocks.first) * groups.count],
                 plane.type, groups.count, to);
  }
}

Plane scales_of(const WeightCodec& codec, const ModuleTensors& tensors, std::string_view part,
                ModuleTensors::Types types) {
  return tensors.plane(part, types,
                       {ceil_div(tensors.outputs(), codec.block_rows),
                        ceil_div(tensors.inputs(), codec.form.group)});
}

WeightForm form_with(const WeightCodec& codec, const Plane& scales) {
  WeightForm form = codec.form;
  if (form.group == WeightForm::kWholeRow || form.codes == Quantization::fp8) return form;
  form.scales = scales.type == "F16"    ? ScaleType::float16
                : scales.type == "BF16" ? ScaleType::bfloat16
                                        : ScaleType::float32;
  return form;
}

void refuse_act_order(const ModuleTensors& tensors, std::string_view part, int group) {
  if (!tensors.find(part)) return;
  const int inputs = tensors.inputs();
  const auto groups =
      read_rectangle<int32_t>(tensors.plane(part, {"I32"}, {1, inputs}), {0, 1}, {0, inputs});
  for (int input = 0; input < inputs; ++input) {
    if (groups[input] == input / group) continue;
    tensors.complain(part,
                     "reorders the inputs (act-order, or desc_act), which Lockstep does not "
                     "implement; use a checkpoint that was made without it");
  }
}

}  // namespace lockstep::codecs
