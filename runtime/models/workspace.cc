#include "runtime/models/workspace.h"

#include <algorithm>

namespace lockstep {
namespace {

/// Room for the widest of the attention and MLP blocks, given how many of each part they hold.
Activations widest(RankContext rank, const ModelSpec& spec, int max_tokens, int kv_parts,
                   int mlp_parts) {
  int width = 0;
  for (const StackSpec* stack : {&spec.decoder, spec.encoder ? &*spec.encoder : &spec.decoder}) {
    const ShardPlan shard = plan_shard(stack->shape, rank.ranks.rank(), rank.ranks.size());
    const int heads = shard.query_heads.count + kv_parts * shard.kv_heads.count;
    width = std::max({width, heads * stack->shape.head_dim, mlp_parts * shard.mlp.count});
  }
  return {rank.backend, rank.backend.traits().activation_type, max_tokens, width};
}

}  // namespace

Workspace::Workspace(RankContext rank, const ModelSpec& spec, int max_tokens)
    : sum(rank.backend, rank.backend.traits().partial_type, max_tokens, spec.hidden_size, 1),
      residual(rank.backend, DType::float32, max_tokens, spec.hidden_size),
      normed(rank.backend, rank.backend.traits().activation_type, max_tokens, spec.hidden_size),
      expanded(widest(rank, spec, max_tokens, 2, spec.decoder.mlp.up.empty() ? 1 : 2)),
      mixed(widest(rank, spec, max_tokens, 0, 1)) {
  for (const RotarySpec& rotary : spec.rotaries) {
    angles.emplace_back(rank.backend, DType::float32,
                        (rotary.short_context > 0 ? 3 : 1) * max_tokens,
                        2 * static_cast<int>(rotary.frequencies.size()));
  }
}

}  // namespace lockstep
