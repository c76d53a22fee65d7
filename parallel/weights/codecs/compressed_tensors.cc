// compressed-tensors: groups of modules, each in FP8, FP4, or integers that are packed or not.

#include <algorithm>
#include <map>
#include <optional>

#include "parallel/weights/codecs/codecs.h"
#include "parallel/weights/codecs/unpack.h"

namespace lockstep::codecs {
namespace {

/// `weight_packed` [N, K/8] has unsigned codes, and `weight_zero_point` is packed along N.
ModuleReader open_packed(const WeightCodec& codec, const ModuleTensors& tensors) {
  const int bits = bits_of(codec.form);
  const int outputs = tensors.outputs();
  const Plane codes =
      tensors.plane("weight_packed", {"I32"}, {outputs, words_for(tensors.inputs(), bits)});
  const Plane scales = scales_of(codec, tensors, "weight_scale", kFloats);
  const Plane zeros =
      codec.form.zeros
          ? tensors.plane("weight_zero_point", {"I32"},
                          {words_for(outputs, bits), ceil_div(tensors.inputs(), codec.form.group)})
          : Plane();
  // Older symmetric files keep zeros of 0, but never pack them.
  const StoredTensor* unread = zeros.read ? nullptr : tensors.find("weight_zero_point");
  if (unread && unread->dtype_name == "I32") {
    tensors.complain("weight_zero_point",
                     "holds zeros, but the quantisation settings say symmetric; correct one");
  }
  refuse_act_order(tensors, "weight_g_idx", codec.form.group);
  return {.form = form_with(codec, scales),
          .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            const Range groups = groups_of(inputs, codec.form.group);
            unpack_along(codes, bits, rows, inputs, to.codes);
            read_scales(scales, codec.block_rows, rows, groups, to.scales);
            if (zeros.read) unpack_across(zeros, {.bits = bits}, rows, groups, to.zeros);
          }};
}

void read_signed(const Plane& plane, Range rows, Range columns, uint8_t* to) {
  plane.read(rows, columns, to);
  std::for_each_n(to, size_t{1} * rows.count * columns.count, [](uint8_t& code) { code ^= 0x80; });
}

/// `weight` [N, K] and `weight_zero_point` have a signed byte for each code, however few its bits.
ModuleReader open_bytes(const WeightCodec& codec, const ModuleTensors& tensors) {
  const Plane codes = tensors.plane("weight", {"I8"}, {tensors.outputs(), tensors.inputs()});
  const Plane scales = scales_of(codec, tensors, "weight_scale", kFloats);
  const Plane zeros =
      codec.form.zeros ? scales_of(codec, tensors, "weight_zero_point", {"I8"}) : Plane();
  refuse_act_order(tensors, "weight_g_idx", codec.form.group);
  return {.form = form_with(codec, scales),
          .read_codes = [=](Range rows, Range inputs, const CodedRows& to) {
            const Range groups = groups_of(inputs, codec.form.group);
            read_signed(codes, rows, inputs, to.codes);
            read_scales(scales, codec.block_rows, rows, groups, to.scales);
            if (zeros.read) read_signed(zeros, rows, groups, to.zeros);
          }};
}

std::string read_strategy(const Config& weights) {
  if (weights.has("strategy"))
    return read_choice(weights, "strategy",
                       {"tensor", "channel", "group", "block", "tensor_group"});
  if (!weights.has("group_size")) return "tensor";
  return weights.number("group_size") == -1 ? "channel" : "group";
}

WeightCodec read_integers(const Config& weights, bool packed, DType model_type) {
  const std::string strategy = read_strategy(weights);
  const bool zeros = !weights.flag("symmetric", true);
  if (strategy != "channel" && strategy != "group" && (strategy != "tensor" || zeros)) {
    weights.refuse("strategy",
                   "Lockstep reads integers by channel or group, and symmetric ones by tensor");
  }
  if (strategy == "group") weights.size("group_size");
  const ScaleType scales = model_type == DType::float16    ? ScaleType::float16
                           : model_type == DType::bfloat16 ? ScaleType::bfloat16
                                                           : ScaleType::float32;
  WeightCodec codec = integers(weights, "num_bits", scales, zeros);
  codec.open = packed ? open_packed : open_bytes;
  if (!packed) codec.form.codes = Quantization::int8;
  if (strategy == "tensor") codec.block_rows = kWhole;
  return codec;
}

WeightCodec read_floats(const Config& weights, const Config& activations) {
  if (!weights.flag("symmetric", true)) weights.refuse("symmetric", "Lockstep reads only true");
  const std::string strategy = read_strategy(weights);
  if (weights.size("num_bits", 8) == 4) {
    const int group = weights.size("group_size");
    if (group != 16 && group != 32) weights.refuse("group_size", "FP4 has groups of 16 or 32");
    return group == 16 ? nvfp4_of_compressed_tensors() : mxfp4();
  }
  if (weights.size("num_bits", 8) != 8)
    weights.refuse("num_bits", "Lockstep reads floats of 4 or 8 bits");
  const bool fp8_activations =
      activations.text("type") == "float" && activations.size("num_bits", 8) == 8;
  if (strategy == "block") return fp8_by_block(weights, "block_structure", fp8_activations);
  if (strategy == "tensor_group") weights.refuse("strategy", "Lockstep reads that only for FP4");
  return fp8(strategy == "tensor" ? kWhole : 1,
             strategy == "group" ? weights.size("group_size") : kWhole, fp8_activations);
}

WeightCodec read_codec(const Config& group, const SchemeInput& input) {
  const Config weights = group["weights"].as_object();
  const Config order = weights["actorder"];
  if (order.is_text() ? order.as_text() != "weight" && order.as_text() != "static"
                      : weights.flag("actorder", false)) {
    weights.refuse("actorder",
                   "Lockstep does not implement act-order, in which weight_g_idx reorders the "
                   "inputs; use a checkpoint with none, or with weight or static");
  }
  const std::string format =
      read_choice(group.has("format") ? group : input.settings, "format",
                  {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                   "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"});
  if (read_choice(weights, "type", {"int", "float"}) == "float")
    return read_floats(weights, group.section("input_activations"));
  // A mixture that names no group's format packs the weights whose activations stay float.
  const bool packed =
      format == "mixed-precision" ? !group.has("input_activations") : format == "pack-quantized";
  return read_integers(weights.over(Config::parse(R"({"num_bits": 8})", "the defaults")), packed,
                       input.model_type);
}

void add_name(const std::string& name, const Config& place, WeightScheme::Rule& rule) {
  if (name == "Linear") {
    rule.roles.insert(rule.roles.end(), {Role::linear, Role::head});
  } else if (name == "Embedding") {
    rule.roles.push_back(Role::embedding);
  } else if (name.starts_with("re:")) {
    rule.modules.add_regex(name.substr(3), place);
  } else {
    rule.modules.add_exact(name);
  }
}

}  // namespace

WeightScheme read_compressed_tensors(const SchemeInput& input) {
  const Config& settings = input.settings;
  if (!settings.section("transform_config").empty())
    settings.refuse("transform_config", "Lockstep does not implement transforms");
  if (settings.section("sparsity_config").text("format", "dense") != "dense")
    settings["sparsity_config"].refuse("format", "Lockstep does not read sparse layouts");
  if (settings.section("config_groups").empty() && !settings.has("kv_cache_scheme"))
    settings.refuse("config_groups", "it must say how the weights are quantised");

  WeightScheme scheme{.methods = {"compressed-tensors", "compressed_tensors"}};
  WeightScheme::Rule& ignored = scheme.rules.emplace_back();
  for (const std::string& name : settings.texts("ignore"))
    add_name(name, settings["ignore"], ignored);
  // Whole names come first, then regular expressions in the order of their text, then classes.
  std::map<std::pair<int, std::string>, WeightScheme::Rule> ordered;
  for (const auto& [name, group] : settings["config_groups"].members()) {
    if (!group.as_object().has("weights")) continue;
    const WeightCodec codec = read_codec(group, input);
    group.required("targets");
    for (const std::string& target : group.texts("targets")) {
      const bool is_class = target == "Linear" || target == "Embedding";
      WeightScheme::Rule& rule =
          ordered[target.starts_with("re:") ? std::pair(1, target) : std::pair(2 * is_class, name)];
      rule.codec = codec;
      add_name(target, group["targets"], rule);
    }
  }
  for (auto& [order, rule] : ordered) scheme.rules.push_back(std::move(rule));
  return scheme;
}

}  // namespace lockstep::codecs
