#include "runtime/models/blocks/recurrent.h"

#include <cmath>
#include <limits>

#include "core/fail.h"

namespace lockstep {
namespace {

HeadShard shard_of(const RecurrentSpec& spec, int rank, int ranks) {
  if (ranks > spec.value_heads) {
    reject(
        "there are {0} ranks, but the recurrent layers have only {1} heads; use at most {1} ranks",
        ranks, spec.value_heads);
  }
  return shard_heads({spec.value_heads, spec.key_heads, spec.value_dim}, rank, ranks);
}

}  // namespace

Recurrent::Recurrent(const RecurrentSpec& spec, const BlockSite& site, StateRule rule)
    : Block(site),
      shard_(shard_of(spec, site.shard.rank, site.shard.ranks)),
      scan_{.rule = rule,
            .heads = {shard_.query_heads.count, shard_.kv_heads.count, shard_.layout.group,
                      shard_.query_heads.first, spec.key_dim, spec.value_dim},
            .most_step = std::numeric_limits<float>::infinity()},
      spec_(spec),
      heads_per_norm_(rule == StateRule::delta ? 1 : shard_.layout.group) {
  const StateHeads& heads = scan_.heads;
  for (int rank = 0; rank < site.shard.ranks; ++rank)
    norms_span_ranks_ |=
        shard_of(spec, rank, site.shard.ranks).query_heads.first % heads_per_norm_ != 0;
  out_ = declare_adaptable(
      site.rows({spec.module + ".out_proj", value_width(), values_from(0)}, spec.value_dim));
  const int tokens = site.shard.max_tokens;
  qkv_ = reserve(DType::float32, tokens, heads.channels());
  squares_ = reserve(mean_square_type(site.shard.partial_type), tokens, spec.value_heads, 1);
  needs_.all_tokens = true;
  needs_.caches.push_back({.state_size = heads.state_size(), .state_heads = heads});
  needs_.weight_bytes +=
      sizeof(float) * (kTaps * heads.channels() + heads.value_width() + 2 * heads.value_heads);
  needs_.flops_per_token +=
      (rule == StateRule::delta ? 7.0 : 5.0) * heads.value_width() * spec.key_dim;
}

std::string Recurrent::name(std::string_view tensor) const {
  return fmt::format("{}{}.{}", site_.prefix, spec_.module, tensor);
}

Range Recurrent::keys_from(int first) const {
  return {first + shard_.kv_heads.first * spec_.key_dim, scan_.heads.key_width()};
}

Range Recurrent::values_from(int first) const {
  return {first + shard_.query_heads.first * spec_.value_dim, scan_.heads.value_width()};
}

// The gates are few, and an error in a decay grows with every token, so they are never quantised.
void Recurrent::declare_inputs(std::vector<Segment> in, std::vector<Segment> gates, bool bias) {
  WeightSpec weight = site_.columns({}, bias);
  weight.segments = std::move(in);
  in_ = declare_adaptable(weight);
  weight.segments = std::move(gates);
  weight.role = Role::plain;
  gates_ = declare_adaptable(weight);
  gate_rows_ = reserve(DType::float32, site_.shard.max_tokens, weight.kept_outputs());
}

void Recurrent::load_convolution(const WeightLoader& loader, const std::array<Range, 3>& parts,
                                 bool bias) {
  const int all = 2 * key_width() + value_width();
  const int taps = spec_.taps;
  const std::vector<float> stored = loader.floats(name("conv1d.weight"), {all, 1, taps}, {0, taps});
  std::vector<float> weights((kTaps - taps) * scan_.heads.channels());
  for (int tap = 0; tap < taps; ++tap) {
    for (const Range part : parts) {
      for (int c = part.first; c < part.end(); ++c) weights.push_back(stored[c * taps + tap]);
    }
  }
  conv_weights_ = loader.upload(weights);
  if (!bias) return;
  std::vector<float> biases;
  for (const Range part : parts)
    std::ranges::copy(loader.floats(name("conv1d.bias"), {all}, part), std::back_inserter(biases));
  conv_bias_ = loader.upload(biases);
}

std::vector<float> Recurrent::of_own_heads(const WeightLoader& loader,
                                           std::string_view tensor) const {
  return loader.floats(name(tensor), {spec_.value_heads}, shard_.query_heads);
}

void Recurrent::load(const WeightLoader& loader) {
  in_.load(loader);
  gates_.load(loader);
  out_.load(loader);
  std::vector<float> rate = of_own_heads(loader, "A_log");
  for (float& each : rate) each = static_cast<float>(-std::exp(double{each}));
  rate_ = loader.upload(rate);
  step_bias_ = loader.upload(of_own_heads(loader, "dt_bias"));
  scan_.rate = rate_.get();
  scan_.step_bias = step_bias_.get();
}

Rows Recurrent::mix(const BlockStep& step, const Rows& normed) const {
  StateKernels& kernels = step.backend.states();
  const StateHeads& heads = scan_.heads;
  ScanArgs scan = scan_;
  scan.qkv = qkv_.first(step, normed.count);
  scan.gates = gate_rows_.first(step, normed.count);
  scan.state = step.pool.state(site_.cache);
  scan.batch = step.input.states;

  const Rows projected = apply_adapted(step, in_, normed, step.space.expanded);
  apply_adapted(step, gates_, normed, scan.gates);
  kernels.convolve({.in = columns(projected, 0, heads.channels()),
                    .weights = conv_weights_.get(),
                    .bias = conv_bias_.get(),
                    .state = scan.state,
                    .batch = scan.batch,
                    .out = scan.qkv});
  kernels.scan(scan);

  const Rows values = columns(scan.qkv, 2 * heads.key_width(), heads.value_width());
  const Rows squares = squares_.first(step, normed.count);
  kernels.gate_heads({.heads = heads,
                      .values = values,
                      .gate = columns(projected, heads.channels(), heads.value_width()),
                      .squares_before = scan.rule == StateRule::delta,
                      .squares = squares});
  if (norms_span_ranks_) all_reduce({step.backend, step.ranks}, squares);
  const Rows out = step.space.mixed.first(normed.count, heads.value_width());
  kernels.norm_heads({.heads = heads,
                      .values = values,
                      .squares = squares,
                      .heads_per_norm = heads_per_norm_,
                      .weight = norm_weight_.get(),
                      .epsilon = site_.norm.epsilon,
                      .out = out});
  return out;
}

}  // namespace lockstep
