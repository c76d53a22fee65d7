#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "parallel/weights/weight_scheme.h"
#include "runtime/models/blocks/delta_net_spec.h"
#include "runtime/models/blocks/experts_spec.h"
#include "runtime/models/blocks/latent_attention_spec.h"
#include "runtime/models/blocks/mamba_spec.h"
#include "runtime/models/blocks/mlp_and_experts_spec.h"
#include "runtime/models/blocks/specs.h"
#include "runtime/models/rotary.h"

namespace lockstep {

/// Where the norms stand, around a block f.
enum class Residual {
  pre_norm,     ///< x + f(norm(x)), and with a post norm x + post_norm(f(norm(x))).
  from_norm,    ///< norm(x) + f(norm(x)).
  post_norm,    ///< norm(x + f(x)).
  side_by_side  ///< x + f(norm(x)) + g(norm(x)) for a layer's blocks, with one all-reduce.
};

/// Each names the `norm` and `post_norm` around it, spells out the `numbers` that its arithmetic
/// depends on, and has a `make_block`.
using BlockSpec =
    std::variant<AttentionSpec, CrossAttentionSpec, MlpSpec, LayerInputSpec, ExpertsSpec,
                 MlpAndExpertsSpec, DeltaNetSpec, MambaSpec, LatentAttentionSpec>;

struct LayerSpec {
  std::vector<BlockSpec> blocks;
  std::string scalar;  ///< A tensor of one number, which multiplies the layer's whole output.

  /// Its first block of this kind.
  template <typename Spec>
  Spec& get() {
    for (BlockSpec& block : blocks) {
      if (auto* spec = std::get_if<Spec>(&block)) return *spec;
    }
    fail("a layer lacks a block that its family asks for");
  }
};

/// A decoder or an encoder. Names are as in the blocks' specs, but whole.
struct StackSpec {
  std::vector<LayerSpec> layers;
  std::string prefix;     ///< The blocks' names follow this and the layer's number.
  std::string positions;  ///< A learned table.
  std::string embedding_norm;
  std::string final_norm;
  int first_number = 0;  ///< Of its first layer, in those names.
};

/// A stack's blocks of one kind, in order.
template <typename Spec, typename Stack>
auto each(Stack& stack) {
  std::vector<std::reference_wrapper<std::conditional_t<std::is_const_v<Stack>, const Spec, Spec>>>
      found;
  for (auto& layer : stack.layers) {
    for (auto& block : layer.blocks) {
      if (auto* spec = std::get_if<Spec>(&block)) found.emplace_back(*spec);
    }
  }
  return found;
}

/// What makes a model a multi-token prediction head. Its input is a projection of two normalised
/// halves: the next token's embedding, and a hidden state. Its vocabulary is its target's.
struct MtpSpec {
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  bool own_embedding = false;  ///< Its target has that only in another stage.
};

struct DraftSpec;

/// A model as data. One implementation runs every family from this.
struct ModelSpec {
  std::string family;
  int hidden_size = 0;
  int vocab_size = 0;
  int context = 0;
  bool context_is_a_limit = true;  ///< Otherwise it is only the default of `--max-model-len`.
  StackSpec decoder;
  std::optional<StackSpec> encoder;

  NormSpec norm;
  Residual residual = Residual::pre_norm;
  float input_scale = 1;    ///< Multiplies the embeddings, also those that a request gives.
  float update_scale = 1;   ///< Multiplies what each block adds.
  bool transposed = false;  ///< The blocks' matrices are stored as [inputs, outputs].
  std::vector<RotarySpec> rotaries;
  int position_offset = 0;  ///< The row of position 0 in a learned table.

  std::vector<std::string> embedding;  ///< Its names, of which a checkpoint may have any.
  float embedding_scale = 1;
  std::string head = "lm_head";
  bool tied_embeddings = false;
  std::string head_bias;  ///< With its `.bias`.
  float head_scale = 1;
  float head_softcap = 0;

  /// The checkpoint decides whether these exist.
  bool optional_block_biases = false;
  bool optional_head_bias = false;

  bool reads_per_layer_config = false;
  bool overflows_float16 = false;
  DType stored_type = DType::float32;          ///< Of the tensors that are floats.
  std::shared_ptr<const WeightScheme> scheme;  ///< Null if the folder has no quantisation settings.
  /// Of the whole config. It is 0 for the families that stored batches know by their numbers.
  uint64_t config_hash = 0;
  std::optional<MtpSpec> mtp;
  /// What drafts for it. It changes no answer, and so no fingerprint.
  std::shared_ptr<const DraftSpec> draft;

  /// As in `ModelInfo`.
  int short_context() const { return rotaries.empty() ? 0 : rotaries.front().short_context; }
  bool is_quantized() const { return scheme && scheme->has_codecs(); }
  /// Of the settings that give quantised tensors their meaning, or else 0.
  uint64_t scheme_hash() const { return scheme ? scheme->hash : 0; }
  /// Every number that the arithmetic depends on, for comparing two models.
  uint64_t fingerprint() const;
  /// Lets the tensors overrule the config: their type, their names, and which of them exist.
  void reconcile(const WeightSource& weights);
};

}  // namespace lockstep
