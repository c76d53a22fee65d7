// NVFP4: two E2M1 codes in a byte, an FP8 scale for each 16 of them, and one more for the tensor.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

constexpr WeightForm kForm{Quantization::fp4, ScaleType::e4m3, 16};

template <bool kDivides>
ModuleReader open(const WeightCodec& codec, const ModuleTensors& tensors) {
  const Plane codes = tensors.plane(kDivides ? "weight_packed" : "weight", {"U8"},
                                    {tensors.outputs(), ceil_div(tensors.inputs(), 2)});
  const Plane scales = scales_of(codec, tensors, "weight_scale", {"F8_E4M3"});
  const char* part = kDivides ? "weight_global_scale" : "weight_scale_2";
  float stored = 0;
  read_scales(tensors.plane(part, kFloats, {1, 1}), 1, {0, 1}, {0, 1}, &stored);
  const float factor = kDivides ? 1 / stored : stored;
  if (!std::isfinite(factor))
    tensors.complain(part, fmt::format("is {}, which gives no finite weights; correct it", stored));
  return {.form = kForm, .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            unpack_along(codes, 4, rows, inputs, to.codes);
            read_scales(scales, 1, rows, groups_of(inputs, kForm.group), to.scales);
            std::fill_n(to.row_scales, rows.count, factor);
          }};
}

}  // namespace

WeightCodec nvfp4_of_modelopt() { return {open<false>, "nvfp4", kForm}; }
WeightCodec nvfp4_of_compressed_tensors() { return {open<true>, "nvfp4", kForm}; }

}  // namespace lockstep::codecs
