#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "runtime/models/blocks/block.h"
#include "runtime/models/model_spec.h"

namespace lockstep {

/// A smaller model, or a multi-token prediction head, that drafts in its target's last stage.
struct DraftSpec {
  ModelSpec model;
  Quantization quantization = Quantization::none;
  bool alone = false;   ///< Only the stage's first rank runs it.
  bool staged = false;  ///< Its target has several stages.
  // Of a model that has been opened. A head's are among its target's.
  std::shared_ptr<const Checkpoint> checkpoint;  ///< Null for random weights.
  std::shared_ptr<const WeightSource> weights;

  /// For a head: its target's tensors decide what the embedding is called, and whether it is tied.
  void share_vocabulary(const ModelSpec& target) {
    model.embedding = target.embedding;
    model.mtp->own_embedding = staged && !target.tied_embeddings;
  }
  WeightFormat format(DType type) const {
    return {type, quantization, model.is_quantized() ? model.scheme : nullptr};
  }
  /// How many of a sequence's positions it follows, if the target takes `max_model_len`.
  int context(int max_model_len) const {
    return model.context_is_a_limit ? std::min(model.context, max_model_len) : max_model_len;
  }
  /// What a rank of that stage holds of it, beside this share of the target.
  std::optional<Shard> shard_beside(const Shard& target) const {
    if (alone && target.rank > 0) return std::nullopt;
    return Shard{.rank = target.rank,
                 .ranks = alone ? 1 : target.ranks,
                 .format = format(target.format.type)};
  }
};

/// Whether a head drafts from the model's final hidden states.
inline bool feeds_mtp_head(const ModelSpec& spec) { return spec.draft && spec.draft->model.mtp; }

}  // namespace lockstep
