#include "kernels/cuda/quantized/fp8_rows.h"

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

namespace lockstep::cuda {
namespace {

bool holds_nan(std::span<const uint8_t> codes) {
  uint8_t largest = 0;
  for (const uint8_t code : codes) largest = std::max<uint8_t>(largest, code & 0x7f);
  return largest == 0x7f;
}

/// Of scales [groups][outputs]. It is empty unless every run of 128 outputs shares them.
std::vector<float> block_scales_of(const std::vector<float>& scales, int groups, int outputs) {
  const int pitch = round_up(groups, 4);
  std::vector<float> shared(static_cast<size_t>(ceil_div(outputs, kFp8Block)) * pitch);
  for (int group = 0; group < groups; ++group) {
    for (int output = 0; output < outputs; ++output) {
      const float own = scales[group * outputs + output];
      float& common = shared[output / kFp8Block * pitch + group];
      if (output % kFp8Block == 0) common = own;
      if (own != common) return {};
    }
  }
  return shared;
}

}  // namespace

bool fits_fp8_rows(const MatrixSource& source) {
  const WeightForm& form = source.form;
  if (!source.fp8_activations || form.codes != Quantization::fp8) return false;
  // Narrower scales would grow by a hundredth of the matrix or more, unless a row has only one.
  const bool scales_fit = form.group == WeightForm::kWholeRow
                              ? form.scales != ScaleType::e4m3
                              : form.group == kFp8Block && form.scales == ScaleType::float32 &&
                                    (source.first_input | source.inputs) % kFp8Block == 0;
  return scales_fit && source.outputs > 0 && source.inputs > 0 &&
         source.outputs % quantized::kPanel == 0 &&
         (source.first_input | source.inputs | source.unit) % quantized::kGroup == 0;
}

std::unique_ptr<quantized::Weights> load_fp8_rows(const MatrixSource& source,
                                                  MatrixLoader& loader) {
  MatrixSource widened = source;
  widened.form.scales = ScaleType::float32;
  auto weights = std::make_unique<quantized::Weights>(widened);
  const Fp8Rows rows{weights->layout};
  const int groups = rows.groups();
  const int outputs = source.outputs;
  const size_t inputs = source.inputs;
  std::vector<float> scales(static_cast<size_t>(groups) * outputs);
  const size_t most_shared =
      rows.has_groups() ? ceil_div(outputs, kFp8Block) * round_up(groups, 4) : 0;
  weights->data =
      loader.allocate(rows.scale_at(0, 0) + sizeof(float) * (scales.size() + most_shared));

  const auto write = [&](int first, int count, std::byte* to) {
    auto* codes = reinterpret_cast<uint8_t*>(to);
    std::vector<float> read(static_cast<size_t>(count) * groups);
    source.read_codes(first, count, {codes, read.data()});
    for (int row = 0; row < count; ++row) {
      // As in panels, so that our kernels need not look for NaN among the codes.
      const bool spoilt = holds_nan({codes + row * inputs, inputs});
      for (int group = 0; group < groups; ++group) {
        scales[group * outputs + first + row] =
            spoilt ? std::numeric_limits<float>::quiet_NaN() : read[row * groups + group];
      }
    }
  };
  loader.load_rows(outputs, inputs, write, weights->data.get());

  const std::vector<float> shared =
      rows.has_groups() ? block_scales_of(scales, groups, outputs) : std::vector<float>();
  weights->layout.fp8_rows = shared.empty() ? 1 : kFp8Block;
  scales.insert(scales.end(), shared.begin(), shared.end());
  loader.send(std::as_bytes(std::span(scales)), weights->data.get() + rows.scale_at(0, 0));
  return weights;
}

}  // namespace lockstep::cuda
