#include "runtime/models/families/families.h"

#include <cmath>
#include <map>

namespace lockstep::families {
namespace {

constexpr int kMostLayersOrHeads = 4096;
constexpr int kLargestHead = 576;

}  // namespace

Activation read_activation(const Config& config, const std::string& key, const std::string& name) {
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_new" || name == "gelu_fast" || name == "gelu_pytorch_tanh") {
    return Activation::gelu_tanh;
  }
  if (name == "relu") return Activation::relu;
  if (name == "relu2") return Activation::relu_squared;
  config.refuse(key, "Lockstep implements silu, gelu, gelu_new, gelu_pytorch_tanh, relu and relu2");
}

float usual_scale(const AttentionShape& shape) {
  if (shape.query_heads > kMostLayersOrHeads || shape.head_dim < 1 ||
      shape.head_dim > kLargestHead) {
    reject(
        "config.json gives {} heads of size {}; Lockstep takes up to {} heads, and head sizes from "
        "1 to {}",
        shape.query_heads, shape.head_dim, kMostLayersOrHeads, kLargestHead);
  }
  return static_cast<float>(1 / std::sqrt(shape.head_dim));
}

std::vector<LayerSpec> repeat_layer(int count, std::vector<BlockSpec> blocks) {
  if (count > kMostLayersOrHeads) {
    reject("config.json gives {} layers; Lockstep takes up to {}", count, kMostLayersOrHeads);
  }
  return std::vector(count, LayerSpec{std::move(blocks)});
}

AttentionShape even_heads(int hidden_size, int heads) {
  if (hidden_size % heads != 0) {
    reject("config.json gives {} heads, which do not divide its hidden size of {}; correct it",
           heads, hidden_size);
  }
  return {heads, heads, hidden_size / heads};
}

void add_rotary(const Config& config, RotaryBasis basis, ModelSpec& spec,
                const std::function<bool(const AttentionSpec&)>& turns) {
  std::map<int, int> by_size;
  const auto index_for = [&](int head_dim) {
    const auto [entry, added] = by_size.try_emplace(head_dim, spec.rotaries.size());
    basis.head_dim = head_dim;
    if (added) spec.rotaries.push_back(read_rotary(config, basis));
    return entry->second;
  };
  index_for(basis.head_dim);
  for (AttentionSpec& attention : each<AttentionSpec>(spec.decoder)) {
    if (!turns || turns(attention)) attention.rotary = index_for(attention.shape.head_dim);
  }
}

int read_window(const Config& config, int fallback) {
  if (config.has("sliding_window")) return config.size("sliding_window");
  return config.is_null("sliding_window") ? 0 : fallback;
}

void set_windows(const Config& config, int window, const std::function<bool(int)>& usual,
                 StackSpec& stack) {
  std::vector<LayerSpec>& layers = stack.layers;
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && types.size() != layers.size()) {
    config.refuse("layer_types", fmt::format("it must name each of {} layers", layers.size()));
  }
  for (int index = 0; index < std::ssize(layers); ++index) {
    const bool sliding = types.empty() ? usual(index) : types[index] == "sliding_attention";
    if (!types.empty() && !sliding && types[index] != "full_attention") {
      config.refuse("layer_types", "Lockstep implements full_attention and sliding_attention");
    }
    layers[index].get<AttentionSpec>().window = sliding ? window : 0;
  }
}

void require_off(const Config& config, const std::string& key) {
  if (config.flag(key, false)) config.refuse(key, "Lockstep does not implement that");
}

}  // namespace lockstep::families
