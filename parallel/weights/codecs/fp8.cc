// FP8: `weight` F8_E4M3 [N, K], times a scale for each block, each output or the whole tensor.

#include <algorithm>
#include <vector>

#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

ModuleReader open(const WeightCodec& codec, const ModuleTensors& tensors) {
  const Plane codes = tensors.plane("weight", {"F8_E4M3"}, {tensors.outputs(), tensors.inputs()});
  // Whatever its name, it multiplies.
  const std::string_view part = codec.form.group == kWhole
                                    ? tensors.either({"weight_scale", "weight_scale_inv", "scale"})
                                    : tensors.either({"weight_scale_inv", "weight_scale", "scale"});
  const Plane scales = scales_of(codec, tensors, part, {"F32", "BF16", "F16", "F8_E8M0"});
  return {.form = codec.form, .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            codes.read(rows, inputs, to.codes);
            read_scales(scales, codec.block_rows, rows, groups_of(inputs, codec.form.group),
                        to.scales);
          }};
}

/// The method `fp8` has no key that tells a scale for the tensor from one for each output.
ModuleReader open_unblocked(const WeightCodec& codec, const ModuleTensors& tensors) {
  const StoredTensor* scale = tensors.find(tensors.either({"weight_scale", "weight_scale_inv"}));
  WeightCodec found = codec;
  if (scale && std::ranges::count(scale->shape, tensors.outputs()) > 0) found.block_rows = 1;
  return open(found, tensors);
}

}  // namespace

WeightCodec fp8(int block_rows, int group, bool fp8_activations) {
  return {open, "fp8", {Quantization::fp8, ScaleType::float32, group}, block_rows, fp8_activations};
}

WeightCodec fp8_by_block(const Config& settings, std::string_view key, bool fp8_activations) {
  const std::vector<int> block = settings.integers(key);
  const auto is_size = [](int size) { return size > 0 && size <= 1 << 24; };
  if (block.size() != 2 || !std::ranges::all_of(block, is_size))
    settings.refuse(key, "it must be a block's outputs and inputs, such as [128, 128]");
  return fp8(block[0], block[1], fp8_activations);
}

WeightScheme read_fp8(const SchemeInput& input) {
  const Config& settings = input.settings;
  read_choice(settings, "fmt", {"e4m3", "float8_e4m3fn"});
  read_choice(settings, "scale_fmt", {"float", "float32", "ue8m0"});
  read_choice(settings, "activation_scheme", {"dynamic", "static"});
  WeightCodec codec = fp8(kWhole, kWhole, true);
  codec.open = open_unblocked;
  if (settings.has("weight_block_size")) codec = fp8_by_block(settings, "weight_block_size", true);
  WeightScheme scheme{.methods = {"fp8"}};
  scheme.leave_float(read_parts(settings, {"modules_to_not_convert", "ignored_layers"}));
  scheme.add({Role::linear}, codec);
  return scheme;
}

WeightScheme read_fbgemm_fp8(const SchemeInput& input) {
  WeightScheme scheme{.methods = {"fbgemm_fp8"}};
  scheme.leave_float(read_parts(input.settings, {"modules_to_not_convert"}));
  scheme.add({Role::linear}, fp8(1, kWhole, true));
  return scheme;
}

}  // namespace lockstep::codecs
