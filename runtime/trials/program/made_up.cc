#include "runtime/trials/program/made_up.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#include "core/dtype.h"

namespace lockstep::trials {
namespace {

/// A prime. Each row of a matrix is a run of one pattern, which starts at one of so many places.
constexpr size_t kPlaces = 100003;

size_t place_of(int64_t seed, int row) { return (seed * 7919 + row * int64_t{613}) % kPlaces; }

std::vector<std::byte> stored(const Values& values, DType type) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  convert(values.data(), DType::float64, bytes.data(), type, values.size());
  return bytes;
}

/// About the root of the mean square of a random code's value.
double size_of_code(Quantization codes) {
  return codes == Quantization::int8 || codes == Quantization::fp8 ? 128 : 4;
}

void give_codes(MatrixSource& source, int64_t seed, bool by_row) {
  const WeightForm form = source.form;
  const int range = size_of_code(form.codes) > 4 ? 256 : 16;
  const auto pattern = std::make_shared<std::vector<uint8_t>>(kPlaces + source.inputs);
  for (int64_t i = 0; uint8_t& code : *pattern) {
    code = static_cast<uint8_t>((noise({1, i++}) + 1) / 2 * range);
    if (form.codes == Quantization::fp8 && code % 128 == 127) --code;  // That one is NaN.
  }
  // Powers of two, which every type of scale holds.
  const auto least = static_cast<float>(
      std::exp2(-std::round(std::log2(size_of_code(form.codes) * std::sqrt(source.inputs)))));
  const bool in_blocks =
      !by_row && form.codes == Quantization::fp8 && form.group != WeightForm::kWholeRow;
  source.read_codes = [=, inputs = source.inputs, groups = source.groups()](int first, int count,
                                                                            CodedRows to) {
    for (int row = first; row < first + count; ++row) {
      const uint8_t* codes = &(*pattern)[place_of(seed, row)];
      to.codes = std::copy_n(codes, inputs, to.codes);
      const bool has_row_scale = form.scales == ScaleType::e4m3;
      if (has_row_scale) *to.row_scales++ = least * static_cast<float>(1 + row % 3 % 2);
      for (int group = 0; group < groups.count; ++group) {
        const bool doubled = (*pattern)[place_of(group, in_blocks ? row / form.group : row)] % 2;
        *to.scales++ = (has_row_scale ? 1 : least) * (doubled ? 2.0F : 1.0F);
        if (form.zeros) *to.zeros++ = static_cast<uint8_t>(range / 2 - 2 + codes[group] % 4);
      }
    }
  };
}

}  // namespace

Rows repeating_rows(Workbench& bench, int64_t seed, DType type, int count, int width) {
  Values values = noise(seed, size_t{kPeriod} * width, DType::float64);
  for (int i = 0; double& value : values) {
    const int row = i / width;
    const int run = i++ % width / 128;
    const double size = std::abs(value);
    value = std::copysign(size > 0.5 ? 1 : size > 0.25 ? 0.5 : size > 0.1 ? 0.25 : 0, value);
    value = std::ldexp(value, row % 2 - ((row + run) % 3 == 2 ? 1 : 0));
  }
  const std::vector<std::byte> period = stored(values, type);
  const size_t bytes = size_of(type) * width * count;
  std::byte* data = bench.blank(bytes);
  for (size_t done = 0; done < bytes; done += period.size())
    bench.write(period.data(), data + done, std::min(period.size(), bytes - done));
  return {data, type, count, width, width};
}

std::vector<std::byte> noise_bytes(int64_t seed, DType type, size_t count) {
  const std::vector<std::byte> pattern =
      stored(noise(seed, std::min(count, kPlaces), DType::float64), type);
  std::vector<std::byte> bytes(count * size_of(type));
  for (size_t done = 0; done < bytes.size(); done += pattern.size())
    std::memcpy(&bytes[done], pattern.data(), std::min(pattern.size(), bytes.size() - done));
  return bytes;
}

MatrixSource made_up_matrix(MatrixSource shape, int64_t seed, DType type, bool by_row) {
  if (shape.form.is_stored()) {
    give_codes(shape, seed, by_row);
    return shape;
  }
  const auto pattern = std::make_shared<std::vector<std::byte>>(
      stored(noise(2, kPlaces + shape.inputs, DType::float64, 2 / std::sqrt(shape.inputs)), type));
  shape.read = [=, pitch = shape.inputs * size_of(type)](int first, int count, void* to) {
    for (int row = 0; row < count; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * pitch,
                  &(*pattern)[place_of(seed, first + row) * size_of(type)], pitch);
    }
  };
  return shape;
}

}  // namespace lockstep::trials
