#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/fields.h"

namespace lockstep {

struct RotarySpec {
  std::vector<float> frequencies;  ///< One for each pair of a head that turns.
  float scale = 1;                 ///< Multiplies the sines and cosines.
  int context = 0;                 ///< The longest sequence that these settings allow.
  /// With `longrope`, these turn all of a sequence while it has at most `short_context` tokens.
  std::vector<float> short_frequencies;
  int short_context = 0;
};

/// What a family knows about its rotary embedding before the RoPE settings are read.
struct RotaryBasis {
  int head_dim = 0;
  int positions = 0;      ///< The config's own limit.
  int max_model_len = 0;  ///< The user's, or 0.
  double base = 10000;
  /// The default share of a head that turns. Empty for a family in which all of it must.
  std::optional<double> share;
  std::string share_key = "partial_rotary_factor";
  /// For layers that have their own base under this key, and that `rope_scaling` leaves alone.
  std::string local_base_key;
};

/// The object that holds the RoPE settings of the full layers, or of the `local` ones.
Config scaling_section(const Config& config, bool local = false);

/// Reads the RoPE settings in any of their spellings.
RotarySpec read_rotary(const Config& config, const RotaryBasis& basis);

}  // namespace lockstep
