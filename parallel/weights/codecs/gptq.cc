// GPTQ: `qweight` [K/8, N] in words of inputs, `qzeros` [K/G, N/8] in words of outputs, and
// `scales` [K/G, N]. With 8 bits, a word holds four.

#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

template <int kVersion>
ModuleReader open(const WeightCodec& codec, const ModuleTensors& tensors) {
  const int bits = bits_of(codec.form);
  const int group = codec.form.group;
  const int groups = ceil_div(tensors.inputs(), group);
  const int outputs = tensors.outputs();
  const Plane codes =
      tensors.turned("qweight", {"I32"}, {words_for(tensors.inputs(), bits), outputs});
  const Plane zeros = tensors.turned("qzeros", {"I32"}, {groups, words_for(outputs, bits)});
  const Plane scales = tensors.turned("scales", kFloats, {groups, outputs});
  refuse_act_order(tensors, "g_idx", group);
  // Version 1 stores each zero less one. GPTQModel subtracts from whole words, so a zero of 0
  // borrows from its neighbour, and adding to whole words undoes that.
  const uint32_t ones = bits == 4 ? 0x11111111 : 0x01010101;
  const WordOrder order{.bits = bits, .added = kVersion == 1 ? ones : 0};
  return {.form = form_with(codec, scales),
          .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            unpack_along(codes, bits, rows, inputs, to.codes);
            unpack_across(zeros, order, rows, groups_of(inputs, group), to.zeros);
            read_scales(scales, 1, rows, groups_of(inputs, group), to.scales);
          }};
}

WeightCodec read_codec(const Config& settings) {
  WeightCodec codec = integers(settings, "bits", ScaleType::float16, true);
  const char* key = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
  codec.open = read_choice(settings, key, {"gptq", "gptq_v2"}) == "gptq" ? open<1> : open<2>;
  if (settings.flag("desc_act", false) && !settings.flag("static_groups", false) &&
      codec.form.group != kWhole) {
    settings.refuse(
        "desc_act",
        "Lockstep does not implement act-order, in which g_idx reorders the inputs; use "
        "a checkpoint that was made without it");
  }
  if (settings.flag("is_marlin_format", false))
    settings.refuse("is_marlin_format", "Lockstep does not read Marlin's layout");
  if (settings.has("adapter")) settings.refuse("adapter", "Lockstep does not implement that");
  read_choice(settings, "pack_dtype", {"int32"});
  return codec;
}

}  // namespace

WeightScheme read_gptq(const SchemeInput& input) {
  const Config settings = input.settings.over(Config::parse(R"({"group_size": 128})", "defaults"));
  const WeightCodec codec = read_codec(settings);
  WeightScheme scheme{.methods = {"gptq", "gptq_marlin", "auto_gptq", "moe_wna16"}};
  // `dynamic` only adjusts what would be quantised anyway. Qwen 3.5's names both float tables.
  const bool has_head = settings.flag("lm_head", false);
  scheme.rules.push_back({.roles = {Role::embedding}});
  if (!has_head) scheme.rules.back().roles.push_back(Role::head);
  for (const auto& [key, own] : settings["dynamic"].members()) {
    const bool excludes = key.starts_with("-:");
    WeightScheme::Rule& rule = scheme.rules.emplace_back();
    rule.modules.add_regex(key.substr(excludes || key.starts_with("+:") ? 2 : 0),
                           settings["dynamic"]);
    if (!excludes) rule.codec = read_codec(own.as_object().over(settings));
  }
  if (has_head) scheme.add({Role::head}, codec);
  scheme.add({Role::linear}, codec);
  WeightScheme::Rule& rest = scheme.rules.back();
  for (const Config& batch : settings["modules_in_block_to_quantize"].items()) {
    rest.roles.clear();
    for (const Config& name : batch.items()) rest.modules.add_parts(name.as_text());
  }
  return scheme;
}

}  // namespace lockstep::codecs
