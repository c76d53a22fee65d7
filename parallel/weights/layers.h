#pragma once

// The tensor-parallel layers. They queue work on a back end, and never ask which device it is.

#include <memory>
#include <optional>

#include "kernels/backend.h"
#include "parallel/transport/communicator.h"
#include "parallel/weights/activations.h"
#include "parallel/weights/weights.h"

namespace lockstep {

/// A rank's back end, and the communicator that works on its memory.
struct RankContext {
  Backend& backend;
  Communicator& ranks;
};

/// Adds up every rank's dense `sum`, in place.
void all_reduce(RankContext rank, const Rows& sum);

/// Each rank computes its own outputs from all the inputs.
class ColumnParallel {
 public:
  ColumnParallel(const WeightLoader& loader, const WeightSpec& spec)
      : weight_(loader.matrix(spec)), bias_(loader.bias(spec)), outputs_(spec.kept_outputs()) {}

  void apply(RankContext rank, const Rows& in, const Rows& out) const;
  int outputs() const { return outputs_; }

 private:
  std::unique_ptr<Matrix> weight_;
  DeviceVector bias_;
  int outputs_;
};

/// Lets two layers that run side by side share one all-reduce.
struct Summing {
  bool accumulates = false;
  bool reduces = true;
};

/// Each rank computes all the outputs from its own inputs, and one all-reduce adds them up.
class RowParallel {
 public:
  RowParallel(const WeightLoader& loader, const WeightSpec& spec, Summing summing)
      : weight_(loader.matrix(spec)), unit_(spec.unit), summing_(summing) {}

  /// `sum` is dense and in the partial type. A bias is for the caller to add afterwards.
  void apply(RankContext rank, const Rows& in, const Rows& sum) const;

 private:
  std::unique_ptr<Matrix> weight_;
  int unit_;
  Summing summing_;
};

struct VocabularyWeights {
  WeightSpec embedding;
  float embedding_scale = 1;
  std::optional<WeightSpec> head;  ///< Without it, the embedding serves as both.
  std::string head_bias;           ///< A whole name, or empty.
  float head_softcap = 0;
};

/// The embedding and the output head, of which each rank holds some tokens' rows.
class VocabParallel {
 public:
  VocabParallel(RankContext rank, const WeightLoader& loader, const VocabularyWeights& weights);

  /// Writes this rank's part of `sum`, for an all-reduce to complete. See `EmbedArgs`.
  void embed(RankContext rank, const int32_t* tokens, const int32_t* previous_tokens,
             const Rows& sum) const;
  /// Float32 logits over the whole vocabulary, valid on rank 0 until the next call.
  Rows logits(RankContext rank, const Rows& hidden) const;

 private:
  std::unique_ptr<Matrix> embedding_;
  std::unique_ptr<Matrix> head_;
  DeviceVector head_bias_;
  float embedding_scale_;
  float head_softcap_;
  int vocab_size_;
  Range own_;
  int widest_;  ///< Every rank sends rows of this width.
  Activations share_;
  Activations gathered_;
  Activations whole_;
};

}  // namespace lockstep
