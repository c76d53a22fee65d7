#include "parallel/weights/module_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

/// The place of a later row.
CodedRows from_row(const CodedRows& to, const WeightForm& form, Range inputs, size_t row) {
  const size_t groups = groups_of(inputs, form.group).count;
  return {to.codes + row * inputs.count, to.scales + row * groups,
          form.zeros ? to.zeros + row * groups : nullptr,
          form.scales == ScaleType::e4m3 ? to.row_scales + row : nullptr};
}

/// A rectangle of a stored form, in memory of its own.
struct CodedRectangle {
  CodedRectangle(const ModuleReader& reader, Range rows, Range inputs)
      : groups(groups_of(inputs, reader.form.group)),
        codes(size_t{1} * rows.count * inputs.count),
        scales(size_t{1} * rows.count * groups.count),
        zeros(scales.size()),
        row_scales(rows.count, 1.0F) {
    reader.read_codes(rows, inputs, {codes.data(), scales.data(), zeros.data(), row_scales.data()});
  }

  Range groups;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
  std::vector<uint8_t> zeros;
  std::vector<float> row_scales;
};

/// What each code stands for, less the usual zero unless the form has its own.
std::array<float, 256> values_of(const WeightForm& form) {
  std::array<uint8_t, 256> codes{};
  std::iota(codes.begin(), codes.end(), 0);
  std::array<float, 256> values{};
  if (form.codes == Quantization::fp8) {
    convert(codes.data(), DType::fp8_e4m3, values.data(), DType::float32, codes.size());
    return values;
  }
  constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int zero = form.zeros ? 0 : form.codes == Quantization::int8 ? 128 : 8;
  for (const int code : codes) {
    values[code] = form.codes == Quantization::fp4 ? kE2m1[code % 8] * (code < 8 ? 1.0F : -1.0F)
                                                   : static_cast<float>(code - zero);
  }
  return values;
}

/// The part of a group that lies among some inputs, counted from the first of those.
Range part_of_group(Range inputs, int group, int size) {
  const int64_t start = int64_t{group} * size - inputs.first;
  return Range::between(static_cast<int>(std::max<int64_t>(start, 0)),
                        static_cast<int>(std::min<int64_t>(start + size, inputs.count)));
}

float fp8_scale_of(const float* values, int count) {
  constexpr float kLargestCode = 448;
  uint32_t largest = 0;  // As bits, by which a NaN is the largest of all.
  for (int i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<uint32_t>(values[i]) & 0x7fffffffU);
  return std::max(std::bit_cast<float>(largest) / kLargestCode, FLT_MIN);
}

}  // namespace

MatrixSource stack_rows(std::vector<ModuleRows> parts, Range inputs, int unit, size_t size) {
  MatrixSource source{.inputs = inputs.count, .form = parts.front().reader.form, .unit = unit};
  source.fp8_activations = true;
  for (const ModuleRows& part : parts) {
    source.outputs += part.rows.count;
    source.fp8_activations &= part.reader.fp8_activations;
  }
  // Calls `visit(reader, rows, place)` for the parts of some of the stack's rows.
  auto for_each_part = [parts = std::move(parts), inputs](int first_row, int count, auto visit) {
    int start = 0;
    for (const auto& [reader, rows] : parts) {
      const int first = std::max(first_row, start);
      const int end = std::min(first_row + count, start + rows.count);
      if (first < end && inputs.count > 0)
        visit(reader, Range{rows.first + first - start, end - first}, first - first_row);
      start += rows.count;
    }
  };
  if (!source.form.is_stored()) {
    source.read = [each = std::move(for_each_part), inputs, size](int first, int count, void* to) {
      each(first, count, [&](const ModuleReader& reader, Range rows, size_t place) {
        reader.read(rows, inputs, static_cast<std::byte*>(to) + place * inputs.count * size);
      });
    };
    return source;
  }
  source.first_input = inputs.count > 0 ? inputs.first : 0;
  source.read_codes = [each = std::move(for_each_part), inputs](int first, int count,
                                                                const CodedRows& to) {
    each(first, count, [&](const ModuleReader& reader, Range rows, size_t place) {
      reader.read_codes(rows, inputs, from_row(to, reader.form, inputs, place));
    });
  };
  return source;
}

ModuleReader every_nth_row(ModuleReader reader, int first, int step) {
  reader.read_codes = [whole = reader, first, step](Range rows, Range inputs, const CodedRows& to) {
    if (step == 1) return whole.read_codes({first + rows.first, rows.count}, inputs, to);
    const CodedRectangle all(whole, {first + rows.first * step, (rows.count - 1) * step + 1},
                             inputs);
    const int groups = all.groups.count;
    for (int row = 0; row < rows.count; ++row) {
      const CodedRows out = from_row(to, whole.form, inputs, row);
      const int64_t from = int64_t{row} * step;
      std::copy_n(&all.codes[from * inputs.count], inputs.count, out.codes);
      std::copy_n(&all.scales[from * groups], groups, out.scales);
      if (out.zeros) std::copy_n(&all.zeros[from * groups], groups, out.zeros);
      if (out.row_scales) *out.row_scales = all.row_scales[from];
    }
  };
  return reader;
}

ModuleReader dequantized(const ModuleReader& reader, DType type) {
  if (!reader.form.is_stored()) return reader;
  const auto read = [reader, type, values = values_of(reader.form)](Range rows, Range inputs,
                                                                    void* to) {
    if (rows.count == 0 || inputs.count == 0) return;
    const CodedRectangle all(reader, rows, inputs);
    std::vector<float> line(inputs.count);
    for (int64_t row = 0; row < rows.count; ++row) {
      const uint8_t* codes = &all.codes[row * inputs.count];
      for (int group = 0; group < all.groups.count; ++group) {
        const Range part = part_of_group(inputs, all.groups.first + group, reader.form.group);
        const float scale = all.scales[row * all.groups.count + group] * all.row_scales[row];
        const float zero = all.zeros[row * all.groups.count + group];
        for (int i = part.first; i < part.end(); ++i) line[i] = (values[codes[i]] - zero) * scale;
      }
      convert(line.data(), DType::float32,
              static_cast<std::byte*>(to) + row * inputs.count * size_of(type), type, inputs.count);
    }
  };
  return {.read = read};
}

ModuleReader rounded_to_fp8(TensorReader read, DType type, int all_inputs) {
  static constexpr int kGroup = kRoundedFp8.group;
  ModuleReader reader{.form = kRoundedFp8};
  reader.read_codes = [read = std::move(read), type, all_inputs](Range rows, Range inputs,
                                                                 CodedRows to) {
    // A scale depends on all of its group, of which another rank may hold a part.
    Range whole = groups_of(inputs, kGroup).times(kGroup);
    whole.count = std::min(whole.count, all_inputs - whole.first);
    const size_t pitch = whole.count * size_of(type);
    std::vector<std::byte> stored(rows.count * pitch);
    read(rows, whole, stored.data());
    std::vector<float> line(whole.count);
    for (int row = 0; row < rows.count; ++row, to.codes += inputs.count) {
      convert(&stored[row * pitch], type, line.data(), DType::float32, whole.count);
      for (int first = 0; first < whole.count; first += kGroup) {
        const int count = std::min(kGroup, whole.count - first);
        const float scale = *to.scales++ = fp8_scale_of(&line[first], count);
        for (int i = first; i < first + count; ++i) line[i] /= scale;
      }
      convert(&line[inputs.first - whole.first], DType::float32, to.codes, DType::fp8_e4m3,
              inputs.count);
    }
  };
  return reader;
}

}  // namespace lockstep
