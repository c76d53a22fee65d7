#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/models/blocks/specs.h"
#include "runtime/models/blocks/step.h"

namespace lockstep {

/// Which share of a model is meant, and how its matrices are held.
struct Shard {
  int rank = 0;
  int ranks = 1;
  WeightFormat format;
  // These matter only for a model that will run.
  int max_tokens = 0;
  DType activation_type = DType::float32;
  DType partial_type = DType::float64;
  std::optional<Range> layers;  ///< Of a pipeline's stage. Without it, all.
  int first_cache = 0;          ///< In the pool. A drafter's caches follow its target's.
  bool records_routes = false;  ///< See `Workspace::routes`.
};

/// A layer's routed experts, each of which has a counter of its tokens.
struct CountedExperts {
  Range counters;
  int width = 0;
};

/// What a block asks of one rank, or a whole model does. It follows from the specs alone.
struct Needs {
  uint64_t weight_bytes = 0;
  std::vector<CacheNeed> caches;
  int expanded_width = 0;  ///< As in `Workspace`.
  int mixed_width = 0;
  size_t scratch_bytes = 0;
  size_t carried_bytes = 0;
  int counters = 0;
  std::vector<CountedExperts> experts;
  /// Its `mix` takes all of a step's tokens, also where only some of them need logits.
  bool all_tokens = false;
  /// It reads the tokens, and the embeddings that the stack leaves in `carried`.
  bool token_ids = false;

  // The rank's share. Of several blocks, the largest.
  Range query_heads;
  Range kv_heads;
  int mlp_width = 0;

  // The least work of a decoder's step.
  double flops_per_token = 0;
  double bytes_per_step = 0;
  double flops_per_key = 0;
  double cached_per_key = 0;  ///< In elements.

  std::vector<WeightSpec> adaptable;  ///< The matrices that an adapter may change.
  int draft_caches = 0;               ///< So many of the last `caches` are a drafter's.

  int routes = 0;  ///< How many routed experts a token has, in all layers together.

  void add(const Needs& other);
};

/// One of a block's projections, with its whole width and this rank's part of it.
struct Projection {
  const std::string& name;
  int outputs = 0;
  Range kept;
};

/// Where a block stands, and what it shares with the rest of its model.
struct BlockSite {
  Shard shard;
  int hidden_size = 0;
  NormSpec norm;
  bool transposed = false;  ///< Matrices are stored as [inputs, outputs].
  bool in_encoder = false;
  std::string stack_prefix;
  std::string prefix;        ///< Of the layer's tensors.
  int cache = 0;             ///< The number of the model's next cache.
  int counter = 0;           ///< And of its next counter.
  size_t scratch_taken = 0;  ///< By a block of which this one is a part.
  bool precise = false;      ///< What int4 harms most in this layer is to be `Segment::precise`.
  int route = 0;             ///< The number of the model's next route. See `Needs::routes`.

  std::string full(const std::string& name) const { return name.empty() ? name : prefix + name; }
  /// From the hidden state to this rank's part of each projection, side by side.
  WeightSpec columns(std::initializer_list<Projection> parts, bool bias) const;
  /// From this rank's part of `inputs` back to the hidden state, summed in such units.
  WeightSpec rows(const Projection& inputs, int unit) const;
};

/// Rows at a fixed place in the workspace's scratch memory.
struct ScratchRows {
  size_t offset = 0;
  Rows shape;

  Rows first(const BlockStep& step, int count) const {
    return {&step.space.scratch[offset], shape.dtype, count, shape.width, shape.stride};
  }
};

/// Null for an empty name.
DeviceVector load_norm(const WeightLoader& loader, const NormSpec& norm, const std::string& name,
                       int size, float gain = 1, std::optional<Range> kept = {});

/// The scale of an FP8 cache's keys ('k') or values ('v'), if the attention module `scope` brings
/// one; otherwise 1. Of one for each head, it is the largest.
float load_cache_scale(const WeightLoader& loader, const std::string& scope, char kind, int heads);

/// One rank's share of a part of a layer. It reads the normalised stream, and gives its part of
/// what is added to the residual. It knows its needs at once, and can run after `load`.
class Block {
 public:
  virtual ~Block() = default;

  const Needs& needs() const { return needs_; }
  /// The whole name of the bias to add to the ranks' sum, or empty.
  const std::string& out_bias() const { return out_bias_; }

  virtual void load(const WeightLoader& loader) = 0;
  /// Does all of the work in which one token affects another.
  virtual Rows mix(const BlockStep& step, const Rows& normed) const = 0;
  /// Turns any of those rows into this rank's part of `sum`.
  virtual void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
                       bool accumulates) const = 0;
  /// Whether `project`, and `mix` unless it needs all tokens, may be given any run of a prefill's
  /// rows. They then read nothing else that has a row for each token.
  virtual bool takes_any_rows() const { return false; }
  /// Of a block whose `project` leaves `sum` alone, and adds up the ranks' parts itself.
  virtual std::optional<Rows> total(const BlockStep& /*step*/, int /*count*/) const { return {}; }
  /// Caches what it will need of the encoder's final hidden states.
  virtual void remember_encoder(const BlockStep& /*step*/, const Rows& /*encoded*/) const {}

 protected:
  explicit Block(BlockSite site)
      : site_(std::move(site)), needs_{.scratch_bytes = site_.scratch_taken} {}
  /// Scratch memory that lasts from `mix` to `project`. Rows start on a multiple of `alignment`.
  ScratchRows reserve(DType type, int64_t rows, int width, int alignment = 16);
  /// Counts a matrix among the needs. `use` is the share of the tokens that pass through it.
  Linear declare(WeightSpec weight, double use = 1);
  /// The same, for one that adapters may change. It is applied by way of blocks/lora.h.
  Linear declare_adaptable(WeightSpec weight, double use = 1) {
    needs_.adaptable.push_back(weight);
    return declare(std::move(weight), use);
  }

  BlockSite site_;
  Needs needs_;
  std::string out_bias_;
};

}  // namespace lockstep
