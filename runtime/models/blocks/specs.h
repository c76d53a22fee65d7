#pragma once

// What a family says of each kind of block. Tensor names lack `.weight` and `.bias`, and follow the
// layer's own prefix. An empty name means that there is no such tensor.

#include <fmt/core.h>

#include <optional>
#include <string>
#include <variant>

#include "kernels/layer_args.h"
#include "parallel/weights/shard_plan.h"

namespace lockstep {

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

  std::string numbers() const {
    return fmt::format("attention {} {} {} {} {} {} {} {} {} {} {}", shape.query_heads,
                       shape.kv_heads, shape.head_dim, scale, in_bias, out_bias, window,
                       rotary.value_or(-1), softcap, alibi, relative_bias.max_distance);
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

/// Each names the `norm` and `post_norm` around it, and spells out the `numbers` that its
/// arithmetic depends on.
using BlockSpec = std::variant<AttentionSpec, CrossAttentionSpec, MlpSpec>;

}  // namespace lockstep
