#include "runtime/models/mtp_input.h"

#include <vector>

namespace lockstep {
namespace {

WeightSpec projection_of(const ModelSpec& spec, const Shard& shard) {
  const int inputs = 2 * spec.hidden_size;
  const BlockSite site{.hidden_size = spec.hidden_size};
  return site.rows({spec.mtp->projection, inputs, deal(inputs, kMlpUnit, shard.rank, shard.ranks)},
                   kMlpUnit);
}

/// Rows of padding, and a trial's, are given no hidden state.
Activations zeros(Backend& backend, DType type, int capacity, int width) {
  const std::vector<std::byte> bytes(size_of(type) * capacity * width);
  return {upload(backend, bytes), type, width};
}

}  // namespace

uint64_t MtpInput::weight_bytes(const ModelSpec& spec, const Shard& shard) {
  return projection_of(spec, shard).kept_bytes(shard.format) + 2 * sizeof(float) * spec.hidden_size;
}

MtpInput::MtpInput(const ModelSpec& spec, const Shard& shard, const WeightLoader& loader)
    : epsilon_(spec.norm.epsilon),
      own_inputs_(projection_of(spec, shard).kept_inputs),
      projection_(projection_of(spec, shard)),
      embedding_norm_(load_norm(loader, spec.norm, spec.mtp->embedding_norm, spec.hidden_size)),
      hidden_norm_(load_norm(loader, spec.norm, spec.mtp->hidden_norm, spec.hidden_size)),
      hidden_(zeros(loader.backend(), shard.activation_type, shard.max_tokens, spec.hidden_size)),
      halves_(loader.backend(), shard.activation_type, shard.max_tokens, 2 * spec.hidden_size) {
  projection_.load(loader);
}

void MtpInput::take_hidden_states(Backend& backend, const Rows& from, const int32_t* rows,
                                  int count) const {
  const Rows to = hidden_.first(count);
  backend.copy_rows({.from = from.data,
                     .from_pitch = pitch_of(from),
                     .index = rows,
                     .to = to.data,
                     .to_pitch = pitch_of(to),
                     .count = count,
                     .bytes = to.width * size_of(to.dtype)});
}

void MtpInput::apply(RankContext rank, const Workspace& space, int count) const {
  const Rows sum = space.sum.first(count);
  const Rows halves = halves_.first(count);
  const auto normalise = [&](const Rows& in, const DeviceVector& weight, int half) {
    rank.backend.add_norm({.update = in,
                           .residual = space.residual.first(count),
                           .first = true,
                           .weight = weight.get(),
                           .epsilon = epsilon_,
                           .out = columns(halves, half * in.width, in.width)});
  };
  all_reduce(rank, sum);
  normalise(sum, embedding_norm_, 0);
  normalise(hidden_.first(count), hidden_norm_, 1);
  projection_.apply_partial(rank.backend, columns(halves, own_inputs_.first, own_inputs_.count),
                            sum, false);
}

}  // namespace lockstep
