// AWQ: `qweight` [K, N/8] and `qzeros` [K/G, N/8], in words of eight outputs, and
// `scales` [K/G, N].

#include "core/fail.h"
#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

/// From the lowest bits up, a word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7.
constexpr WordOrder kOrder{.places = {0, 4, 1, 5, 2, 6, 3, 7}};

/// In an MLP with no gate, AWQ may divide the activation by a vector.
void refuse_scaled_activation(const ModuleTensors& tensors) {
  const std::string& name = tensors.module().name;
  for (const char* part : {".act.scales", ".gelu_impl.scales"}) {
    const std::string scales = name.substr(0, name.rfind('.')) + part;
    if (const StoredTensor* tensor = tensors.source().find(scales)) {
      reject(
          "{}: the tensor {} scales an activation, which Lockstep does not implement; use a "
          "checkpoint in another format",
          tensor->file, scales);
    }
  }
}

ModuleReader open(const WeightCodec& codec, const ModuleTensors& tensors) {
  refuse_scaled_activation(tensors);
  const int group = codec.form.group;
  const int groups = ceil_div(tensors.inputs(), group);
  const int words = words_for(tensors.outputs(), 4);
  const Plane codes = tensors.turned("qweight", {"I32"}, {tensors.inputs(), words});
  const Plane zeros = tensors.turned("qzeros", {"I32"}, {groups, words});
  const Plane scales = tensors.turned("scales", kFloats, {groups, tensors.outputs()});
  return {.form = form_with(codec, scales),
          .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            unpack_across(codes, kOrder, rows, inputs, to.codes);
            unpack_across(zeros, kOrder, rows, groups_of(inputs, group), to.zeros);
            read_scales(scales, 1, rows, groups_of(inputs, group), to.scales);
          }};
}

}  // namespace

WeightScheme read_awq(const SchemeInput& input) {
  const Config settings =
      input.settings.over(Config::parse(R"({"bits": 4, "group_size": 128})", "the defaults"));
  for (const char* key : {"version", "format", "checkpoint_format"})
    read_choice(settings, key, {"gemm"});
  if (settings.text("backend") == "llm-awq") settings.refuse("backend", "Lockstep reads AutoAWQ's");
  if (settings.size("bits") != 4) settings.refuse("bits", "Lockstep reads AWQ of 4 bits");
  if (!settings.flag("zero_point", true)) settings.refuse("zero_point", "Lockstep reads only true");
  WeightCodec codec = integers(settings, "bits", ScaleType::float16, true);
  codec.open = open;

  WeightScheme scheme{.methods = {"awq", "awq_marlin", "auto_awq", "moe_wna16"}};
  ModuleNames left;
  for (const std::string& text : settings.texts("modules_to_not_convert")) left.add_substring(text);
  scheme.leave_float(std::move(left));
  scheme.add({Role::linear}, codec);
  return scheme;
}

}  // namespace lockstep::codecs
