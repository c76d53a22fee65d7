// Latent attention in its absorbed form. The matrix that would make a head's keys from the latents
// multiplies its query instead, and the one for its values multiplies its output. So all heads
// attend to one cached vector a token, which serves as the key and as the value.

#include <algorithm>

#include "runtime/models/blocks/indexer.h"
#include "runtime/models/blocks/lora.h"

namespace lockstep {
namespace {

HeadTensor as_heads(const Rows& rows, int head_dim) {
  return {
      .data = rows.data, .dtype = rows.dtype, .row_stride = rows.stride, .head_stride = head_dim};
}

class LatentAttention final : public IndexedBlock {
 public:
  LatentAttention(const LatentAttentionSpec& spec, const BlockSite& site)
      : IndexedBlock(spec, site),
        heads_(shard_heads({spec.heads, 1, spec.key_dim()}, site.shard.rank, site.shard.ranks)) {
    declare_weights();
    const Shard& shard = site.shard;
    query_latent_ = reserve(shard.activation_type, shard.max_tokens, spec.query_rank);
    queries_ = reserve(shard.activation_type, shard.max_tokens, heads() * spec.key_dim());
    attended_ = reserve(shard.activation_type, shard.max_tokens, heads() * spec.key_dim());
    // The stack gathers mixed rows by way of `expanded`.
    needs_.expanded_width = std::max(needs_.expanded_width, needs_.mixed_width);
    needs_.all_tokens = true;
    needs_.query_heads = heads_.query_heads;
    needs_.kv_heads = heads_.kv_heads;
    if (spec.bias) out_bias_ = site.full("self_attn.o_proj.bias");
    // With an indexer, the keys beyond its limit cost attention nothing.
    if (spec.indexer.limit > 0) return;
    needs_.flops_per_key = 2.0 * heads() * (spec.key_dim() + spec.latent_rank);
    needs_.cached_per_key = spec.key_dim();
  }

  void load(const WeightLoader& loader) override {
    IndexedBlock::load(loader);
    for (Linear* linear : {&down_, &query_, &out_}) linear->load(loader);
    const auto norm = [&](const char* name, int size) {
      return size == 0 ? DeviceVector() : load_norm(loader, site_.norm, site_.full(name), size);
    };
    query_norm_ = norm("self_attn.q_a_layernorm", spec_.query_rank);
    latent_norm_ = norm("self_attn.kv_a_layernorm", spec_.latent_rank);
    load_head_matrices(loader);
    cache_scale_ = load_cache_scale(loader, site_.full("self_attn"), 'k', 1);
  }

  Rows mix(const BlockStep& step, const Rows& normed) const override {
    const int tokens = normed.count;
    const GroupInput& group = step.input.groups[step.pool.group_of(site_.cache)];
    const Rows query_latent = make_latents(step, normed, group);
    const Rows attended = attended_.first(step, tokens);
    AttendArgs attention{.query = as_heads(make_queries(step, query_latent), spec_.key_dim()),
                         .cache = cache(step),
                         .heads = heads_.layout,
                         .batch = group.batch,
                         .score = {.scale = spec_.scale},
                         .out = as_heads(attended, spec_.key_dim())};
    choose_keys(step, normed, query_latent, attention);
    step.backend.attend(attention);

    const Rows values = step.space.mixed.first(tokens, heads() * spec_.value_dim);
    step.backend.latents().multiply_heads(
        {.in = {columns(attended, 0, spec_.latent_rank), spec_.key_dim()},
         .heads = heads(),
         .weights = value_matrices_.get(),
         .weight_type = site_.shard.format.type,
         .out = {columns(values, 0, spec_.value_dim), spec_.value_dim}});
    return values;
  }

  void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
               bool accumulates) const override {
    apply_partial_adapted(step, out_, mixed, sum, accumulates);
  }

  bool takes_any_rows() const override { return true; }

 private:
  int heads() const { return heads_.query_heads.count; }
  int query_dim() const { return spec_.plain_dim + spec_.rotary_dim; }

  CacheView cache(const BlockStep& step) const {
    CacheView view = step.pool.view(site_.cache);
    if (size_of(view.dtype) == 1) view.keys.scale = view.values.scale = cache_scale_;
    return view;
  }

  void declare_weights() {
    const int rank = spec_.query_rank;
    down_ = declare_adaptable(
        site_.columns({{rank > 0 ? "self_attn.q_a_proj" : "", rank, {0, rank}},
                       {"self_attn.kv_a_proj_with_mqa", spec_.key_dim(), {0, spec_.key_dim()}}},
                      spec_.bias));
    WeightSpec query =
        site_.columns({{rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj",
                        spec_.heads * query_dim(), heads_.query_heads.times(query_dim())}},
                      false);
    if (rank > 0) query.inputs = query.kept_inputs.count = rank;
    query_ = declare_adaptable(std::move(query));
    const int size = spec_.value_dim;
    out_ = declare_adaptable(
        site_.rows({"self_attn.o_proj", spec_.heads * size, heads_.query_heads.times(size)}, size));

    // The heads' own matrices are always held as floats.
    const uint64_t elements = uint64_t{1} * heads() * (spec_.plain_dim + size) * spec_.latent_rank;
    const uint64_t bytes = elements * size_of(site_.shard.format.type);
    needs_.weight_bytes += bytes + sizeof(float) * (rank + spec_.latent_rank);
    needs_.bytes_per_step += static_cast<double>(bytes);
    needs_.flops_per_token += 2 * static_cast<double>(elements);
  }

  /// Each head has its keys' rows and then its values'. The latter are held transposed.
  void load_head_matrices(const WeightLoader& loader) {
    const int rows = spec_.plain_dim + spec_.value_dim;
    const int rank = spec_.latent_rank;
    const size_t size = size_of(site_.shard.format.type);
    const TensorReader read =
        loader.open({site_.full("self_attn.kv_b_proj"), spec_.heads * rows, rank}, Role::plain)
            .read;
    const TensorReader read_transposed = transposed(read, size);
    const size_t key_bytes = size * spec_.plain_dim * rank;
    const size_t value_bytes = size * spec_.value_dim * rank;
    std::vector<std::byte> keys(heads() * key_bytes);
    std::vector<std::byte> values(heads() * value_bytes);
    for (int head = 0; head < heads(); ++head) {
      const int first = (heads_.query_heads.first + head) * rows;
      read({first, spec_.plain_dim}, {0, rank}, &keys[head * key_bytes]);
      read_transposed({0, rank}, {first + spec_.plain_dim, spec_.value_dim},
                      &values[head * value_bytes]);
    }
    key_matrices_ = upload(loader.backend(), keys);
    value_matrices_ = upload(loader.backend(), values);
  }

  /// Caches the tokens' latents, and returns what their queries are made from.
  Rows make_latents(const BlockStep& step, const Rows& normed, const GroupInput& group) const {
    const Rows down = apply_adapted(step, down_, normed, step.space.expanded);
    LatentKernels& kernels = step.backend.latents();
    kernels.prepare_heads({.in = {columns(down, spec_.query_rank, spec_.key_dim())},
                           .normed = spec_.latent_rank,
                           .weight = latent_norm_.get(),
                           .epsilon = kLatentEpsilon,
                           .angles = step.space.angles.front().first(down.count),
                           .first_turned = spec_.latent_rank,
                           .adjacent = spec_.adjacent_pairs,
                           .slots = group.slots,
                           .cache = cache(step)});
    if (spec_.query_rank == 0) return normed;
    const Rows latent = query_latent_.first(step, down.count);
    kernels.prepare_heads({.in = {columns(down, 0, spec_.query_rank)},
                           .normed = spec_.query_rank,
                           .weight = query_norm_.get(),
                           .epsilon = kLatentEpsilon,
                           .out = {latent}});
    return latent;
  }

  Rows make_queries(const BlockStep& step, const Rows& query_latent) const {
    const Rows projected = apply_adapted(step, query_, query_latent, step.space.expanded);
    const Rows queries = queries_.first(step, projected.count);
    LatentKernels& kernels = step.backend.latents();
    kernels.multiply_heads({.in = {columns(projected, 0, spec_.plain_dim), query_dim()},
                            .heads = heads(),
                            .weights = key_matrices_.get(),
                            .weight_type = site_.shard.format.type,
                            .out = {columns(queries, 0, spec_.latent_rank), spec_.key_dim()}});
    kernels.prepare_heads(
        {.in = {columns(projected, spec_.plain_dim, spec_.rotary_dim), query_dim()},
         .heads = heads(),
         .angles = step.space.angles.front().first(queries.count),
         .adjacent = spec_.adjacent_pairs,
         .out = {columns(queries, spec_.latent_rank, spec_.rotary_dim), spec_.key_dim()}});
    return queries;
  }

  HeadShard heads_;
  Linear down_;  ///< To the queries' latent, if there is one, and to what is cached.
  Linear query_;
  Linear out_;
  DeviceVector query_norm_;
  DeviceVector latent_norm_;
  float cache_scale_ = 1;
  Buffer key_matrices_;
  Buffer value_matrices_;
  ScratchRows query_latent_;
  ScratchRows queries_;
  ScratchRows attended_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LatentAttentionSpec& spec, const BlockSite& site) {
  return std::make_unique<LatentAttention>(spec, site);
}

}  // namespace lockstep
