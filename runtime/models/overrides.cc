#include "runtime/models/overrides.h"

#include <nlohmann/json.hpp>

namespace lockstep {
namespace {

/// RoPE's settings have an old and a new spelling. This lets an override in either take effect, and
/// keeps one of the scaling from dropping the base.
void respell_rope(Json& config, const Json& overrides) {
  const auto parameters = config.find("rope_parameters");
  if (parameters != config.end() && parameters->is_object()) {
    const bool by_layer = parameters->contains("full_attention");
    Json& own = by_layer ? (*parameters)["full_attention"] : *parameters;
    Json hoisted = Json::object();
    for (const std::string key : {"rope_theta", "partial_rotary_factor"}) {
      // At the top, the full layers' share would hold for the windowed ones too.
      if (!own.contains(key) || (by_layer && key != "rope_theta")) continue;
      hoisted[key] = own[key];
      own.erase(key);
    }
    if (overrides.contains("rope_scaling")) own = Json::object();
    config.update(hoisted);
  }
  if (overrides.contains("rope_parameters")) config.erase("rope_scaling");
}

void merge(const Json& overrides, Json& config, bool nested) {
  const auto has = [&](auto... keys) { return (overrides.contains(keys) || ...); };
  if (has("rope_parameters", "rope_scaling", "rope_theta")) {
    respell_rope(config, overrides);
  }
  for (const auto& [key, value] : overrides.items()) {
    const bool merges = nested || (key.ends_with("_config") && key != "quantization_config");
    if (merges && value.is_object() && config[key].is_object()) {
      merge(value, config[key], true);
    } else {
      config[key] = value;
    }
  }
}

}  // namespace

Config parse_overrides(std::string_view json, const std::string& flag) {
  if (json.empty()) return Config::parse("{}", flag);
  if (const Json value = parse_json(json, flag); !value.is_object()) {
    reject("{} is {}, but must be a JSON object", flag, describe(value));
  }
  return Config::parse(json, flag);
}

Config read_model_config(const std::filesystem::path& folder, std::string_view hf_overrides) {
  const std::filesystem::path file = folder / "config.json";
  Config stored(file);
  const Config overrides = parse_overrides(hf_overrides, "--hf-overrides");
  if (overrides.empty()) return stored;
  Json config = stored.json();
  merge(overrides.json(), config, false);
  return Config::parse(to_text(config), file.string() + " with --hf-overrides");
}

}  // namespace lockstep
