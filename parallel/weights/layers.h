#pragma once

// The tensor-parallel layers. They queue work on a back end, and never ask which device it is.

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "parallel/transport/communicator.h"
#include "parallel/transport/sum_lane.h"
#include "parallel/weights/activations.h"
#include "parallel/weights/weights.h"

namespace lockstep {

/// A rank's back end, and the communicator that works on its memory.
struct RankContext {
  Backend& backend;
  Communicator& ranks;
  SumLane* lane = nullptr;  ///< Only among GPUs.
};

/// Adds up every rank's dense `sum`, in place.
void all_reduce(RankContext rank, const Rows& sum);

/// A linear layer, of which each rank holds a part. It can be applied once it is loaded.
class Linear {
 public:
  Linear() = default;
  explicit Linear(WeightSpec spec) : spec_(std::move(spec)), outputs_(spec_.kept_outputs()) {}

  const WeightSpec& spec() const { return spec_; }
  void load(const WeightLoader& loader);
  /// Column-parallel: computes this rank's outputs from all the inputs, into `space`.
  Rows apply(Backend& backend, const Rows& in, const Activations& space) const;
  /// The same, into rows of this rank's width, which may also be float32.
  void apply(Backend& backend, const Rows& in, const Rows& out) const;
  /// Row-parallel: computes all the outputs from this rank's inputs, for an all-reduce to add up.
  /// `sum` is dense and in the partial type. A bias is for the caller to add afterwards.
  void apply_partial(Backend& backend, const Rows& in, const Rows& sum, bool accumulates) const;

 private:
  WeightSpec spec_;
  int outputs_ = 0;
  std::vector<MatrixPart> parts_;  ///< Only a column-parallel layer may have several.
  DeviceVector bias_;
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
  std::vector<MatrixPart> embedding_;
  std::vector<MatrixPart> head_;  ///< Empty if the embedding serves as both.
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
