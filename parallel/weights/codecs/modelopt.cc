// NVIDIA's ModelOpt: FP8 or NVFP4, for all modules or for each its own.

#include <algorithm>

#include "parallel/weights/codecs/codecs.h"

namespace lockstep::codecs {
namespace {

WeightCodec read_codec(const Config& settings) {
  const std::string algorithm = settings.text("quant_algo");
  if (algorithm == "FP8") return fp8(kWhole, kWhole, true);
  if (algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return fp8(1, kWhole, true);
  if (algorithm == "FP8_PB_WO") {
    // config.json spells the block as compressed-tensors does.
    const Config weights = settings.section("config_groups").section("group_0").section("weights");
    if (weights.has("block_structure")) return fp8_by_block(weights, "block_structure", false);
    const int side = settings.size("group_size", 128);
    return fp8(side, side, false);
  }
  if (algorithm != "NVFP4" && algorithm != "W4A16_NVFP4") {
    settings.refuse("quant_algo",
                    "Lockstep reads FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, NVFP4, W4A16_NVFP4 "
                    "and mixtures of them");
  }
  if (settings.size("group_size", 16) != 16)
    settings.refuse("group_size", "NVFP4 has groups of 16");
  return nvfp4_of_modelopt();
}

void add_each_module(const Config& settings, WeightScheme& scheme) {
  std::vector<WeightScheme::Rule>& rules = scheme.rules;
  for (const auto& [module, own] : settings.required("quantized_layers").members()) {
    const std::optional<WeightCodec> codec = read_codec(own.as_object());
    auto rule = std::ranges::find(rules, codec, &WeightScheme::Rule::codec);
    if (rule == rules.end()) rule = rules.insert(rule, {{}, {}, codec});
    rule->modules.add_parts(module);
  }
}

}  // namespace

WeightScheme read_modelopt(const SchemeInput& input) {
  const Config settings = input.settings.section("quantization").over(input.settings);
  WeightScheme scheme{.methods = {"modelopt"}};
  if (!settings.has("quant_algo") && settings.has("kv_cache_quant_algo")) return scheme;
  scheme.leave_float(read_parts(settings, {"exclude_modules", "ignore"}));
  if (settings.text("quant_algo") == "MIXED_PRECISION") {
    scheme.methods.emplace_back("modelopt_mixed");
    add_each_module(settings, scheme);
    return scheme;
  }
  const WeightCodec codec = read_codec(settings);
  scheme.methods.emplace_back(codec.form.codes == Quantization::fp8 ? "fp8" : "modelopt_fp4");
  scheme.add({Role::linear}, codec);
  // Older files list nothing, and never have a quantised head.
  if (settings.has("exclude_modules") || settings.has("ignore")) scheme.add({Role::head}, codec);
  return scheme;
}

}  // namespace lockstep::codecs
