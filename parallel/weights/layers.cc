#include "parallel/weights/layers.h"

namespace lockstep {
namespace {

bool joins_shares(RankContext rank) { return rank.ranks.size() > 1 && rank.ranks.rank() == 0; }

Activations logit_rows(RankContext rank, int copies, int width) {
  return {rank.backend, DType::float32, copies * rank.backend.traits().max_logit_rows, width};
}

}  // namespace

void all_reduce(RankContext rank, const Rows& sum) {
  if (rank.ranks.size() > 1) rank.ranks.all_reduce(sum.data, sum.count * sum.stride, sum.dtype);
}

void Linear::load(const WeightLoader& loader) {
  parts_ = loader.matrices(spec_);
  bias_ = loader.bias(spec_);
}

Rows Linear::apply(Backend& backend, const Rows& in, const Activations& space) const {
  const Rows out = space.first(in.count, outputs_);
  apply(backend, in, out);
  return out;
}

void Linear::apply(Backend& backend, const Rows& in, const Rows& out) const {
  for (const auto& [matrix, outputs] : parts_) {
    backend.matmul({.in = in,
                    .weight = matrix.get(),
                    .bias = bias_.get() ? bias_.get() + outputs.first : nullptr,
                    .out = columns(out, outputs.first, outputs.count)});
  }
}

void Linear::apply_partial(Backend& backend, const Rows& in, const Rows& sum,
                           bool accumulates) const {
  backend.matmul({.in = in,
                  .weight = parts_.front().matrix.get(),
                  .unit = spec_.unit,
                  .out = sum,
                  .accumulate = accumulates});
}

VocabParallel::VocabParallel(RankContext rank, const WeightLoader& loader,
                             const VocabularyWeights& weights)
    : embedding_(loader.matrices(weights.embedding)),
      head_(weights.head ? loader.matrices(*weights.head) : std::vector<MatrixPart>()),
      embedding_scale_(weights.embedding_scale),
      head_softcap_(weights.head_softcap),
      vocab_size_(weights.embedding.segments.front().outputs),
      own_{weights.embedding.segments.front().kept.first, weights.embedding.kept_outputs()},
      widest_(deal(vocab_size_, kVocabularyUnit, 0, rank.ranks.size()).count),
      share_(logit_rows(rank, joins_shares(rank) ? 0 : 1, widest_)),
      gathered_(logit_rows(rank, joins_shares(rank) ? rank.ranks.size() : 0, widest_)),
      whole_(logit_rows(rank, joins_shares(rank) ? 1 : 0, vocab_size_)) {
  if (weights.head_bias.empty()) return;
  head_bias_ = {rank.backend, loader.floats(weights.head_bias, {vocab_size_}, own_)};
}

void VocabParallel::embed(RankContext rank, const int32_t* tokens, const int32_t* previous_tokens,
                          const Rows& sum) const {
  for (const auto& [matrix, rows] : embedding_) {
    rank.backend.embed({.table = matrix.get(),
                        .first_token = own_.first + rows.first,
                        .tokens = tokens,
                        .previous_tokens = previous_tokens,
                        .out = sum,
                        .scale = embedding_scale_,
                        .accumulate = rows.first > 0});
  }
}

Rows VocabParallel::logits(RankContext rank, const Rows& hidden) const {
  const bool joins = joins_shares(rank);
  const Rows share = columns((joins ? whole_ : share_).first(hidden.count), 0, own_.count);
  for (const auto& [matrix, tokens] : head_.empty() ? embedding_ : head_) {
    rank.backend.matmul({.in = hidden,
                         .weight = matrix.get(),
                         .bias = head_bias_.get() ? head_bias_.get() + tokens.first : nullptr,
                         .out = columns(share, tokens.first, tokens.count),
                         .softcap = head_softcap_});
  }
  const int ranks = rank.ranks.size();
  if (ranks == 1) return share;

  // Rank 0's share is already where it belongs, so its place in `gathered` goes unused.
  auto* gathered = static_cast<std::byte*>(gathered_.first(0).data);
  const size_t pitch = pitch_of(share_.first(0));
  const size_t share_bytes = hidden.count * pitch;
  rank.ranks.gather(joins ? gathered : share.data, gathered, share_bytes);
  const Rows whole = whole_.first(hidden.count);
  for (int from = 1; joins && from < ranks; ++from) {
    const Range tokens = deal(vocab_size_, kVocabularyUnit, from, ranks);
    rank.backend.copy_rows({.from = gathered + from * share_bytes,
                            .from_pitch = pitch,
                            .to = columns(whole, tokens.first, tokens.count).data,
                            .to_pitch = pitch_of(whole),
                            .count = hidden.count,
                            .bytes = tokens.count * sizeof(float)});
  }
  return whole;
}

}  // namespace lockstep
