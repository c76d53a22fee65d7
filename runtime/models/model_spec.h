#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "kernels/layer_args.h"
#include "parallel/weights/shard_plan.h"
#include "runtime/models/rotary.h"

namespace lockstep {

// Tensor names lack `.weight` and `.bias`. An empty name means that there is no such tensor.

/// Where the norms stand, around a block f.
enum class Residual {
  pre_norm,     ///< x + f(norm(x)), and with a post norm x + post_norm(f(norm(x))).
  from_norm,    ///< norm(x) + f(norm(x)).
  post_norm,    ///< norm(x + f(x)).
  side_by_side  ///< x + attention(norm(x)) + mlp(norm(x)), with one all-reduce.
};

struct NormSpec {
  float epsilon = 0;
  bool centred = false;   ///< LayerNorm, which has a bias too, and not RMSNorm.
  bool plus_one = false;  ///< The stored weight is 1 less than the real one.
};

/// Projections that share a name are one tensor, in which they follow each other.
struct AttentionSpec {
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
};

struct MlpSpec {
  std::string norm;
  std::string gate;  ///< Goes through the activation.
  std::string up;    ///< Multiplies the result. A plain MLP has none.
  std::string down;
  std::string post_norm;
  Activation activation = Activation::silu;
  bool bias = false;
};

/// What may differ from layer to layer.
struct LayerSpec {
  float scale = 1;
  int window = 0;  ///< How many positions a query sees, its own included; 0 for all.
  int rotary = 0;  ///< An index into `ModelSpec::rotaries`.
};

/// T5's learned bias for each bucket of distances.
struct RelativeBiasSpec {
  std::string name;
  int buckets = 0;
  int max_distance = 0;
};

/// A decoder or an encoder.
struct StackSpec {
  ModelShape shape;
  std::vector<LayerSpec> layers;
  std::string prefix;  ///< The blocks' names follow this and the layer's number.
  AttentionSpec attention;
  std::optional<AttentionSpec> cross_attention;
  MlpSpec mlp;
  std::string positions;  ///< A learned table.
  std::string embedding_norm;
  std::string final_norm;
  RelativeBiasSpec relative_bias;
};

/// A model as data. One implementation runs every family from this.
struct ModelSpec {
  std::string family;
  int hidden_size = 0;
  int context = 0;
  bool context_is_a_limit = true;  ///< Otherwise it is only the default of `--max-model-len`.
  StackSpec decoder;
  std::optional<StackSpec> encoder;

  NormSpec norm;
  Residual residual = Residual::pre_norm;
  bool transposed = false;  ///< The blocks' matrices are stored as [inputs, outputs].
  std::vector<RotarySpec> rotaries;
  bool alibi = false;
  int position_offset = 0;  ///< The row of position 0 in a learned table.
  float attention_softcap = 0;

  std::vector<std::string> embedding;  ///< Its names, of which a checkpoint may have any.
  float embedding_scale = 1;
  std::string head = "lm_head";
  bool tied_embeddings = false;
  std::string head_bias;  ///< A whole name.
  float head_scale = 1;
  float head_softcap = 0;

  /// The checkpoint decides whether these exist.
  bool optional_block_biases = false;
  bool optional_head_bias = false;
  bool overflows_float16 = false;
  DType stored_type = DType::float32;

  int layer_count() const { return static_cast<int>(decoder.layers.size()); }
  /// The widest window if every layer has one, and otherwise 0.
  int window() const;
  /// As in `ModelInfo`.
  int short_context() const { return rotaries.empty() ? 0 : rotaries.front().short_context; }
  /// Every number that the arithmetic depends on, for comparing two models.
  uint64_t fingerprint() const;
  /// Throws if the model cannot be shared among so many.
  void check_rank_count(int ranks) const;
};

/// Reads `config.json`. A setting that changes the arithmetic and that we lack is refused by name.
/// `max_model_len` is the user's, or 0.
ModelSpec read_model_spec(const std::filesystem::path& folder, int max_model_len);

}  // namespace lockstep
