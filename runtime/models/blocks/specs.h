#pragma once

// What a family says of each kind of block. Tensor names lack `.weight` and `.bias`, and follow the
// layer's own prefix. An empty name means that there is no such tensor.

#include <fmt/core.h>

#include <memory>
#include <optional>
#include <string>

#include "kernels/layer_args.h"
#include "parallel/weights/shard_plan.h"

namespace lockstep {

class Block;
struct BlockSite;

struct NormSpec {
  float epsilon = 0;
  bool centred = false;   ///< LayerNorm, which has a bias too, and not RMSNorm.
  bool plus_one = false;  ///< The stored weight is 1 less than the real one.
};

/// T5's learned bias for each bucket of distances.
struct RelativeBiasSpec {
  std::string name;  ///< With no prefix, since layers share it.
  int buckets = 0;
  int max_distance = 0;
};

/// Projections that share a name are one tensor, in which they follow each other.
struct AttentionSpec {
  AttentionShape shape;
  float scale = 1;
  std::string norm;
  std::string query;
  std::string key;
  std::string value;
  std::string out;
  std::string post_norm;
  std::string query_norm;
  std::string key_norm;
  bool in_bias = false;
  bool out_bias = false;
  bool fused_by_head = false;  ///< The one tensor has each head's query, key and value together.
  int window = 0;              ///< How many positions a query sees, its own included; 0 for all.
  std::optional<int> rotary;   ///< An index into `ModelSpec::rotaries`.
  float softcap = 0;
  bool alibi = false;
  RelativeBiasSpec relative_bias;

  bool norms_span_heads = false;  ///< The query's and the key's norm are over all heads at once.
  bool value_norm = false;        ///< Beside those two, and with no weight.
  bool values_are_keys = false;   ///< The key's projection gives both.
  bool output_gate = false;       ///< In the query's projection, each head is followed by its gate.
  std::string sinks;              ///< A tensor with no `.weight`.
  float query_growth = 0;         ///< See `RotateAndCacheArgs`.
  int growth_period = 1;
  /// It has no keys or values of its own, but reads this layer's. Each layer before has one cache.
  std::optional<int> reads_layer;

  std::string numbers() const {
    return fmt::format("attention {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", shape.query_heads,
                       shape.kv_heads, shape.head_dim, scale, in_bias, out_bias, window,
                       rotary.value_or(-1), softcap, alibi, relative_bias.max_distance,
                       values_are_keys, query_growth, growth_period, reads_layer.value_or(-1));
  }
};

/// Attends to the encoder's output. Of the options, only the scale and the biases apply.
struct CrossAttentionSpec : AttentionSpec {};

struct MlpSpec {
  int width = 0;
  std::string norm;
  std::string gate;  ///< Goes through the activation.
  std::string up;    ///< Multiplies the result. A plain MLP has none.
  std::string down;
  std::string post_norm;
  Activation activation = Activation::silu;
  bool bias = false;

  std::string numbers() const {
    return fmt::format("mlp {} {} {} {}", width, up.empty(), static_cast<int>(activation), bias);
  }
};

/// The share of a second embedding that one of Gemma 4's layers adds through a gate.
struct LayerInputSpec {
  int width = 0;
  int layer = 0;
  int layers = 0;
  int vocab_size = 0;
  std::string norm;
  std::string post_norm;
  Activation activation = Activation::gelu_tanh;

  std::string numbers() const {
    return fmt::format("input {} {}", width, static_cast<int>(activation));
  }
};

// The spec outlives the block.
std::unique_ptr<Block> make_block(const AttentionSpec& spec, const BlockSite& site);
std::unique_ptr<Block> make_block(const CrossAttentionSpec& spec, const BlockSite& site);
std::unique_ptr<Block> make_block(const MlpSpec& spec, const BlockSite& site);
std::unique_ptr<Block> make_block(const LayerInputSpec& spec, const BlockSite& site);

}  // namespace lockstep
