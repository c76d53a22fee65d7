#include "runtime/models/model.h"

namespace lockstep {

Model::Model(RankContext rank, const ModelSpec& spec, const WeightLoader& loader, int max_tokens)
    : rank_(rank),
      space_(rank, spec, max_tokens),
      picked_(rank.backend, rank.backend.traits().activation_type,
              rank.backend.traits().max_logit_rows, spec.hidden_size),
      vocabulary_(rank, loader,
                  declare_vocabulary(
                      spec, plan_shard(spec.decoder.shape, rank.ranks.rank(), rank.ranks.size()))),
      decoder_(rank, spec, spec.decoder, loader, space_) {
  if (spec.encoder) encoder_.emplace(rank, spec, *spec.encoder, loader, space_);
}

void Model::run(const Stack& stack, const StackInput& input, EmbeddedRuns given,
                const BlockPool& pool) const {
  const Rows sum = space_.sum.first(input.count);
  vocabulary_.embed(rank_, input.tokens, input.previous_tokens, sum);
  const size_t pitch = pitch_of(sum);
  for (const EmbeddedRun& run : given) {
    rank_.backend.copy_rows({.from = run.values,
                             .from_pitch = pitch,
                             .to = static_cast<std::byte*>(sum.data) + run.rows.first * pitch,
                             .to_pitch = pitch,
                             .count = run.rows.count,
                             .bytes = pitch});
  }
  stack.forward(input, pool);
}

void Model::encode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const {
  run(*encoder_, input, given, pool);
  decoder_.store_memory(input, pool);
}

void Model::decode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const {
  run(decoder_, input, given, pool);
}

Rows Model::logits(const int32_t* rows, Range part) const {
  const Rows all = space_.normed.first(0);
  const Rows picked = picked_.first(part.count);
  const size_t skipped = rows != nullptr ? 0 : part.first * pitch_of(all);
  rank_.backend.copy_rows({.from = static_cast<const std::byte*>(all.data) + skipped,
                           .from_pitch = pitch_of(all),
                           .index = rows != nullptr ? rows + part.first : nullptr,
                           .to = picked.data,
                           .to_pitch = pitch_of(picked),
                           .count = part.count,
                           .bytes = picked.width * size_of(picked.dtype)});
  return vocabulary_.logits(rank_, picked);
}

}  // namespace lockstep
