#include "runtime/models/stack.h"

#include <utility>

namespace lockstep {
namespace {

HeadTensor as_heads(const Rows& rows, int head_dim) {
  return {
      .data = rows.data, .dtype = rows.dtype, .row_stride = rows.stride, .head_stride = head_dim};
}

/// An encoder's keys are used once, so it attends to them where they are: as one large block.
CacheView view_in_place(const Rows& qkv, const HeadLayout& heads) {
  const auto from_head = [&](int head) {
    return PagedTensor{.data = columns(qkv, head * heads.head_dim, 0).data,
                       .slot_stride = qkv.stride,
                       .head_stride = heads.head_dim};
  };
  return {.keys = from_head(heads.query_heads),
          .values = from_head(heads.query_heads + heads.kv_heads),
          .dtype = qkv.dtype,
          .num_blocks = 1,
          .block_size = qkv.count};
}

}  // namespace

void Stack::forward(const StackInput& input, const BlockPool& pool) const {
  int count = input.count;
  prepare_positions(input);
  all_reduce(rank_, space_.sum.first(count));
  bool first = true;
  for (const Block& block : blocks_) {
    for (const Join& join : block.joins) apply(join, count, std::exchange(first, false));
    const Rows projected = space_.expanded.first(count, block.in.outputs());
    block.in.apply(rank_, space_.normed.first(count), projected);
    Rows mixed =
        block.kind == BlockKind::mlp ? mlp(projected) : attention(block, projected, input, pool);
    // After the last attention, which only an MLP follows, no token affects another.
    if (input.kept && &block == &blocks_.back() - 1) {
      if (input.kept->empty()) return;
      mixed = keep(*input.kept, mixed);
      count = mixed.count;
    }
    block.out.apply(rank_, mixed, space_.sum.first(count));
  }
  apply(last_, count, false);
}

/// Moves these tokens' rows to the front of all that is live after an attention. They go by way of
/// memory that is not, since a device may copy rows in any order.
Rows Stack::keep(std::span<const int32_t> kept, const Rows& attended) const {
  const auto count = static_cast<int>(kept.size());
  const auto gather = [&](Rows rows, const Activations& spare) {
    const size_t bytes = rows.width * size_of(rows.dtype);
    void* gathered = spare.first(0).data;
    rank_.backend.copy_rows({.from = rows.data,
                             .from_pitch = pitch_of(rows),
                             .index = kept.data(),
                             .to = gathered,
                             .to_pitch = bytes,
                             .count = count,
                             .bytes = bytes});
    rank_.backend.copy_rows({.from = gathered,
                             .from_pitch = bytes,
                             .to = rows.data,
                             .to_pitch = pitch_of(rows),
                             .count = count,
                             .bytes = bytes});
    rows.count = count;
    return rows;
  };
  // Even 16-bit sums have room for half of the tokens in float32.
  gather(space_.residual.first(0), space_.sum);
  if (blocks_.back().joins.empty()) gather(space_.normed.first(0), space_.sum);
  return gather(attended, space_.expanded);
}

void Stack::prepare_positions(const StackInput& input) const {
  if (positions_) {
    rank_.backend.embed({.table = positions_.get(),
                         .first_token = first_position_,
                         .tokens = input.positions,
                         .out = space_.sum.first(input.count),
                         .accumulate = true});
  }
  for (size_t index = 0; index < frequencies_.size(); ++index) {
    const auto compute = [&](const DeviceVector& frequencies, const Rows& out) {
      rank_.backend.rotary_angles({.positions = input.positions,
                                   .frequencies = frequencies.get(),
                                   .scale = model_.rotaries[index].scale,
                                   .out = out});
    };
    const Rows angles = space_.angles[index].first(input.count);
    if (model_.rotaries[index].short_context == 0) {
      compute(frequencies_[index], angles);
      continue;
    }
    // Both sets for every token, after the rows from which it is turned, and then its own of them.
    const size_t pitch = pitch_of(angles);
    const auto after = [&](Rows rows) {
      rows.data = static_cast<std::byte*>(rows.data) + input.count * pitch;
      return rows;
    };
    compute(frequencies_[index], after(angles));
    compute(short_frequencies_[index], after(after(angles)));
    rank_.backend.copy_rows({.from = after(angles).data,
                             .from_pitch = pitch,
                             .index = input.angle_rows,
                             .to = angles.data,
                             .to_pitch = pitch,
                             .count = input.count,
                             .bytes = angles.width * sizeof(float)});
  }
}

void Stack::apply(const Join& join, int count, bool first) const {
  Rows update = space_.sum.first(count);
  if (!join.adds) update.data = nullptr;
  rank_.backend.add_norm({.update = update,
                          .bias = join.bias.get(),
                          .residual = space_.residual.first(count),
                          .first = first,
                          .weight = join.weight.get(),
                          .epsilon = model_.norm.epsilon,
                          .out = space_.normed.first(count),
                          .centred = model_.norm.centred,
                          .norm_bias = join.norm_bias.get(),
                          .update_weight = join.update_weight.get(),
                          .replace_residual = join.replaces});
}

ScoreOptions Stack::score_options(const Block& block) const {
  const LayerSpec& layer = spec_.layers[block.layer];
  if (block.kind == BlockKind::cross_attention) return {.scale = layer.scale, .window_right = -1};
  return {.scale = layer.scale,
          .softcap = model_.attention_softcap,
          .alibi_slopes = alibi_slopes_.get(),
          .relative_bias = relative_bias_.get(),
          .bias_radius = spec_.relative_bias.max_distance,
          .window_left = layer.window - 1,
          .window_right = encodes() ? -1 : 0};
}

CacheView Stack::cache_of(const Block& block, const BlockPool& pool) const {
  CacheView cache = pool.layer(block.layer);
  if (size_of(cache.dtype) == 1) {
    cache.keys.scale = block.key_scale;
    cache.values.scale = block.value_scale;
  }
  return cache;
}

Rows Stack::attention(const Block& block, const Rows& projected, const StackInput& input,
                      const BlockPool& pool) const {
  const HeadLayout& heads = shard_.heads;
  const bool cross = block.kind == BlockKind::cross_attention;
  const CacheView cache = encodes() ? view_in_place(projected, heads) : cache_of(block, pool);
  if (!encodes() && !cross) {
    const int rotary = spec_.layers[block.layer].rotary;
    rank_.backend.rotate_and_cache(
        {.qkv = projected,
         .heads = heads,
         .angles = frequencies_.empty() ? Rows() : space_.angles[rotary].first(input.count),
         .slots = input.slots,
         .cache = cache,
         .query_norm = block.query_norm.get(),
         .key_norm = block.key_norm.get(),
         .epsilon = model_.norm.epsilon});
  }
  const Rows attended = space_.mixed.first(input.count, heads.query_heads * heads.head_dim);
  rank_.backend.attend({.query = as_heads(projected, heads.head_dim),
                        .cache = cache,
                        .heads = heads,
                        .batch = cross ? input.cross : input.batch,
                        .score = score_options(block),
                        .out = as_heads(attended, heads.head_dim)});
  return attended;
}

Rows Stack::mlp(const Rows& projected) const {
  const int width = shard_.mlp.count;
  const Rows activated = space_.mixed.first(projected.count, width);
  rank_.backend.activate({.activation = spec_.mlp.activation,
                          .gate = columns(projected, 0, width),
                          .up = spec_.mlp.up.empty() ? Rows() : columns(projected, width, width),
                          .out = activated});
  return activated;
}

void Stack::store_memory(const StackInput& encoded, const BlockPool& pool) const {
  HeadLayout heads = shard_.heads;
  heads.query_heads = 0;
  for (const Block& block : blocks_) {
    if (!block.memory) continue;
    const Rows projected = space_.expanded.first(encoded.count, block.memory->outputs());
    block.memory->apply(rank_, space_.normed.first(encoded.count), projected);
    rank_.backend.rotate_and_cache(
        {.qkv = projected, .heads = heads, .slots = encoded.slots, .cache = cache_of(block, pool)});
  }
}

}  // namespace lockstep
