#include "runtime/models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

struct Settings {
  Config scaling;
  double base = 0;
  int width = 0;
  int positions = 0;
  int trained_positions = 0;
};

int stretched(int positions, double factor) {
  return static_cast<int>(std::clamp(positions * factor, 1.0, double{1 << 24}));
}

/// Slows a frequency by `factor` where `share` is 1, and leaves it where `share` is 0.
void slow(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency / factor * share + frequency * (1 - share));
}

void scale_linearly(const Settings& settings, RotarySpec& spec) {
  const double factor = settings.scaling.positive("factor");
  for (float& frequency : spec.frequencies) slow(frequency, factor, 1);
  spec.context = std::max(spec.context, stretched(settings.positions, factor));
}

void scale_as_llama3(const Settings& settings, RotarySpec& spec) {
  const Config& scaling = settings.scaling;
  const double factor = scaling.positive("factor");
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  for (float& frequency : spec.frequencies) {
    const double turns = settings.trained_positions * frequency / kTurn;
    slow(frequency, factor, turns < low ? 1 : turns >= high ? 0 : (high - turns) / (high - low));
  }
}

void scale_as_yarn(const Settings& settings, RotarySpec& spec) {
  const Config& scaling = settings.scaling;
  const double factor =
      scaling.positive("factor", 1.0 * settings.positions / settings.trained_positions);
  const auto pair_that_turns = [&](double times) {
    return settings.width * std::log(settings.trained_positions / (times * kTurn)) /
           (2 * std::log(settings.base));
  };
  double low = pair_that_turns(scaling.positive("beta_fast", 32));
  double high = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, settings.width - 1.0);
  const double width = high == low ? 0.001 : high - low;
  for (size_t pair = 0; pair < spec.frequencies.size(); ++pair) {
    slow(spec.frequencies[pair], factor, (static_cast<double>(pair) - low) / width);
  }

  const auto gain = [&](double slope) { return 0.1 * slope * std::log(std::max(factor, 1.0)) + 1; };
  const double slope = scaling.get<double>("mscale").value_or(0);
  const double shared_slope = scaling.get<double>("mscale_all_dim").value_or(0);
  const double usual = slope != 0 && shared_slope != 0 ? gain(slope) / gain(shared_slope) : gain(1);
  spec.scale = static_cast<float>(scaling.positive("attention_factor", usual));
  spec.context = std::max(spec.context, stretched(settings.trained_positions, factor));
}

std::vector<float> slowed_by(const Config& scaling, const std::string& key,
                             std::vector<float> frequencies) {
  const std::vector<double> factors = scaling.numbers(key);
  if (factors.size() != frequencies.size() || std::ranges::min(factors) <= 0 ||
      std::isinf(std::ranges::max(factors))) {
    scaling.refuse(key, fmt::format("it must be {} numbers above 0", frequencies.size()));
  }
  for (size_t pair = 0; pair < factors.size(); ++pair) slow(frequencies[pair], factors[pair], 1);
  return frequencies;
}

void scale_as_longrope(const Settings& settings, int max_model_len, RotarySpec& spec) {
  const Config& scaling = settings.scaling;
  const int longest = max_model_len > 0 ? max_model_len : settings.positions;
  const bool can_outgrow = longest > settings.trained_positions;
  if (can_outgrow) {
    spec.short_frequencies = slowed_by(scaling, "short_factor", spec.frequencies);
    spec.short_context = settings.trained_positions;
  }
  spec.frequencies =
      slowed_by(scaling, can_outgrow ? "long_factor" : "short_factor", spec.frequencies);
  for (const char* other : {"long_mscale", "short_mscale"}) {
    if (scaling.has(other)) scaling.refuse(other, "Lockstep implements only attention_factor");
  }
  const double factor =
      scaling.positive("factor", 1.0 * settings.positions / settings.trained_positions);
  const double usual =
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(settings.trained_positions));
  spec.scale = static_cast<float>(scaling.positive("attention_factor", usual));
}

/// The pairs are those of the whole head, but only a share of them turn.
void scale_proportionally(const Settings& settings, RotarySpec& spec) {
  const double turning = settings.scaling.positive("partial_rotary_factor", 1) * settings.width / 2;
  for (int pair = 0; pair < std::ssize(spec.frequencies); ++pair) {
    slow(spec.frequencies[pair], settings.scaling.positive("factor", 1), 1);
    if (pair + 1 > turning) spec.frequencies[pair] = 0;
  }
}

/// How many elements of a head turn.
int turning_width(const Config& config, const Config& scaling, const RotaryBasis& basis) {
  const Config& place = scaling.has(basis.share_key) ? scaling : config;
  const double share = place.positive(basis.share_key, basis.share.value_or(1));
  if (!basis.share && share != 1)
    place.refuse(basis.share_key, "in this family the whole head turns");
  const int width = share > 1 ? 0 : static_cast<int>(basis.head_dim * share);
  if (width == 0 || width % 2 != 0) {
    place.refuse(share == 1 ? "head_dim" : basis.share_key,
                 fmt::format("an even number of a head's {} elements must turn", basis.head_dim));
  }
  return width;
}

}  // namespace

Config scaling_section(const Config& config, bool local) {
  if (local) return config.section("rope_parameters").section("sliding_attention");
  Config scaling = config.section("rope_scaling");
  if (scaling.empty()) scaling = config.section("rope_parameters");
  return scaling.has("full_attention") ? scaling.section("full_attention") : scaling;
}

RotarySpec read_rotary(const Config& config, const RotaryBasis& basis) {
  const bool local = !basis.local_base_key.empty();
  const Config scaling = scaling_section(config, local);
  const double base = config.positive(local ? basis.local_base_key : "rope_theta", basis.base);
  const std::string trained = "original_max_position_embeddings";
  const std::string key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(key, "default");
  const int width =
      type == "proportional" ? turning_width({}, {}, basis) : turning_width(config, scaling, basis);
  const Settings settings{
      .scaling = scaling,
      .base = scaling.positive("rope_theta", base),
      .width = width,
      .positions = basis.positions,
      .trained_positions = config.size(trained, scaling.size(trained, basis.positions))};

  RotarySpec spec{.context = basis.positions};
  // In float32 step by step, as the models were trained: at large positions the last bit shows.
  for (int element = 0; element < width; element += 2) {
    const float exponent = static_cast<float>(element) / static_cast<float>(width);
    spec.frequencies.push_back(1 / static_cast<float>(std::pow(settings.base, exponent)));
  }

  if (type == "linear") {
    scale_linearly(settings, spec);
  } else if (type == "llama3") {
    scale_as_llama3(settings, spec);
  } else if (type == "longrope" || type == "su" || (type == "yarn" && scaling.has("long_factor"))) {
    scale_as_longrope(settings, basis.max_model_len, spec);
  } else if (type == "yarn") {
    scale_as_yarn(settings, spec);
  } else if (type == "proportional") {
    scale_proportionally(settings, spec);
  } else if (type != "default") {
    scaling.refuse(key,
                   "Lockstep implements default, linear, llama3, yarn, longrope and proportional");
  }
  const auto is_finite = [](float number) { return std::isfinite(number); };
  if (!is_finite(spec.scale) || !std::ranges::all_of(spec.frequencies, is_finite) ||
      !std::ranges::all_of(spec.short_frequencies, is_finite)) {
    reject("the RoPE settings in config.json give numbers that are not finite; correct them");
  }
  return spec;
}

}  // namespace lockstep
