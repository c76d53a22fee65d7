#pragma once

#include "runtime/models/blocks/specs.h"

namespace lockstep {

/// DeepSeek's sparse indexer, which chooses the keys that each token attends to.
struct IndexerSpec {
  int limit = 0;  ///< How many. With 0 there is no indexer, and a token attends to all.
  int heads = 0;
  int head_dim = 0;
  bool adjacent_pairs = false;  ///< Of RoPE, which turns the start of a head.
  bool shared = false;          ///< It has no weights, and takes the last choice that was made.
  int context = 0;              ///< The most keys that it chooses among.
};

/// Attention whose keys and values all come from one narrow vector a token. Every family spells its
/// tensors as DeepSeek does, under `self_attn`.
struct LatentAttentionSpec {
  std::string norm;
  std::string post_norm;
  int heads = 0;
  int query_rank = 0;  ///< With 0, the queries come straight from the hidden state.
  int latent_rank = 0;
  // A head of a query or a key is its plain part, and then the part that RoPE turns.
  int plain_dim = 0;
  int rotary_dim = 0;
  int value_dim = 0;
  bool adjacent_pairs = true;
  float scale = 1;
  bool bias = false;  ///< On the projections from the hidden state to a rank, and on the output.
  IndexerSpec indexer;

  /// Of what is cached for a token: the latent, and then the key's part that turns.
  int key_dim() const { return latent_rank + rotary_dim; }

  std::string numbers() const {
    return fmt::format("latent {} {} {} {} {} {} {} {} {} {} {} {} {} {}", heads, query_rank,
                       latent_rank, plain_dim, rotary_dim, value_dim, adjacent_pairs, scale, bias,
                       indexer.limit, indexer.heads, indexer.head_dim, indexer.adjacent_pairs,
                       indexer.shared);
  }
};

std::unique_ptr<Block> make_block(const LatentAttentionSpec& spec, const BlockSite& site);

}  // namespace lockstep
