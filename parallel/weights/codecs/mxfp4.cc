// MXFP4: two E2M1 codes in a byte, and for each 32 of them the exponent of a power of two.

#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

constexpr int kGroup = 32;

ModuleReader open(const WeightCodec& codec, const ModuleTensors& tensors) {
  const int outputs = tensors.outputs();
  const int all_inputs = tensors.inputs();
  const bool as_gpt_oss = tensors.find("weight_blocks") != nullptr;
  const Plane codes =
      as_gpt_oss ? tensors.plane("weight_blocks", {"U8"},
                                 {outputs, ceil_div(all_inputs, kGroup), kGroup / 2})
                 : tensors.plane("weight_packed", {"U8"}, {outputs, ceil_div(all_inputs, 2)});
  const Plane scales =
      scales_of(codec, tensors, as_gpt_oss ? "weight_scales" : "weight_scale", {"U8", "F8_E8M0"});
  return {.form = codec.form, .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            unpack_along(codes, 4, rows, inputs, to.codes);
            read_scales(scales, 1, rows, groups_of(inputs, kGroup), to.scales);
          }};
}

}  // namespace

WeightCodec mxfp4() { return {open, "mxfp4", {Quantization::fp4, ScaleType::e8m0, kGroup}}; }

WeightScheme read_mxfp4(const SchemeInput& input) {
  WeightScheme scheme{.methods = {"mxfp4", "gpt_oss_mxfp4"}};
  scheme.leave_float(read_parts(input.settings, {"modules_to_not_convert"}));
  ModuleNames experts;
  experts.add_substring(".experts.");
  scheme.rules.push_back({std::move(experts), {}, mxfp4()});
  return scheme;
}

}  // namespace lockstep::codecs
