#include "runtime/models/families/recurrent.h"

#include "kernels/state_kernels.h"

namespace lockstep::families {

RecurrentSpec read_recurrent(const Config& config, const RecurrentKeys& keys) {
  const auto read = [&](const SizeKey& size, int most) {
    const int value = config.size(size.key, size.usual);
    if (value > most) config.refuse(size.key, fmt::format("Lockstep takes up to {}", most));
    return value;
  };
  constexpr int kMostHeads = 1024;
  constexpr int kLargestValue = 1024;
  RecurrentSpec spec{.value_heads = read(keys.value_heads, kMostHeads),
                     .key_heads = read(keys.key_heads, kMostHeads),
                     .key_dim = read(keys.key_dim, kLargestStateKey),
                     .value_dim = read(keys.value_dim, kLargestValue),
                     .taps = read(keys.taps, kTaps)};
  if (spec.value_heads % spec.key_heads != 0) {
    config.refuse(keys.key_heads.key, fmt::format("it must divide {}, which is {}",
                                                  keys.value_heads.key, spec.value_heads));
  }
  const std::string activation = config.text(keys.activation, "silu");
  if (read_activation(config, keys.activation, activation) != Activation::silu) {
    config.refuse(keys.activation, "in recurrent layers, Lockstep implements only silu");
  }
  return spec;
}

void require_attention(const Config& config, const char* key, const ModelSpec& spec) {
  if (each<AttentionSpec>(spec.decoder).empty())
    config.refuse(key, "Lockstep needs at least one layer of attention");
}

}  // namespace lockstep::families
