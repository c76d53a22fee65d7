#include "parallel/weights/weight_scheme.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

using Rule = WeightScheme::Rule;

bool covers(const Rule& rule, const std::vector<std::string>& spellings, Role role) {
  return std::ranges::count(rule.roles, role) > 0 ||
         std::ranges::any_of(spellings, [&](const auto& name) { return rule.modules.has(name); });
}

/// The codec of a module that is known to be quantised. Null if the rules leave a doubt.
const WeightCodec* codec_of(const std::vector<Rule>& rules, const std::string& module, Role role) {
  const std::vector<std::string> spellings = spellings_of(module);
  for (const Role as : {role, Role::linear}) {
    for (const Rule& rule : rules) {
      if (rule.codec && covers(rule, spellings, as)) return &*rule.codec;
    }
  }
  const WeightCodec* only = nullptr;
  for (const Rule& rule : rules) {
    if (!rule.codec) continue;
    if (only && *only != *rule.codec) return nullptr;
    only = &*rule.codec;
  }
  return only;
}

}  // namespace

bool WeightScheme::has_codecs() const {
  return std::ranges::any_of(rules, [](const Rule& rule) { return rule.codec.has_value(); });
}

std::string WeightScheme::name() const {
  std::set<std::string> names;
  for (const Rule& rule : rules) {
    if (rule.codec && !methods.front().ends_with(rule.codec->name)) names.insert(rule.codec->name);
  }
  if (names.empty()) return methods.front();
  return fmt::format("{} {}", methods.front(), fmt::join(names, "+"));
}

const WeightCodec* WeightScheme::expected(const std::string& module, Role role) const {
  if (role == Role::plain) return nullptr;
  const std::vector<std::string> spellings = spellings_of(module);
  for (const Rule& rule : rules) {
    if (covers(rule, spellings, role)) return rule.codec ? &*rule.codec : nullptr;
  }
  return nullptr;
}

std::optional<ModuleReader> WeightScheme::open(const ModuleTensors& tensors, Role role) const {
  const std::string_view part = tensors.coded_part();
  if (part.empty()) {
    const std::string_view scale = tensors.either({"weight_scale", "weight_scale_inv"});
    if (has_codecs() && tensors.find(scale) && tensors.find("weight")) {
      tensors.complain(scale,
                       "belongs to a weight that is stored as floats, which may be codes or "
                       "values; if they are values, remove the checkpoint's quantisation settings");
    }
    return std::nullopt;
  }
  const WeightCodec* codec = codec_of(rules, tensors.module().name, role);
  if (!codec) {
    tensors.complain(part, fmt::format("is stored as {}, but no quantization_config or "
                                       "hf_quant_config.json says how to read it; restore that",
                                       tensors.find(part)->dtype_name));
  }
  if (tensors.find("pre_quant_scale")) {
    tensors.complain("pre_quant_scale",
                     "scales a layer's inputs, which Lockstep does not implement; use a checkpoint "
                     "without it");
  }
  ModuleReader reader = codec->open(*codec, tensors);
  reader.fp8_activations = codec->fp8_activations;
  return reader;
}

}  // namespace lockstep
