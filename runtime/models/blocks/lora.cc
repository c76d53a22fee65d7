#include "runtime/models/blocks/lora.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr int kAlignment = 256;

void add_adapters(const BlockStep& step, const WeightSpec& weight, const Rows& in,
                  const Rows& out) {
  const LoraBatch* batch = step.input.lora;
  if (!batch || weight.segments.empty()) return;
  const LoraLayout::Layer& layer = batch->layout->layer_of(weight);
  const bool summed = weight.unit > 0 && batch->layout->exact();
  if (batch->changed[layer.index] == 0) return;
  if (!summed && (in.width == 0 || layer.widest == 0)) return;

  LoraArgs args = batch->args;
  if (in.count < step.input.count) {
    args.tiles = batch->kept_tiles.data();
    args.tile_count = static_cast<int>(batch->kept_tiles.size());
  }
  args.parts = layer.parts;
  args.widest = layer.widest;
  args.in = in;
  args.unit = summed ? weight.unit : 0;
  const int width = layer.parts.count * args.max_rank;
  args.low = {args.low.data, summed ? DType::float64 : DType::float32, in.count, width, width};
  args.out = out;
  LoraKernels& kernels = *step.backend.loras();
  kernels.shrink(args);
  if (summed) all_reduce({step.backend, step.ranks}, args.low);
  kernels.expand(args);
}

}  // namespace

LoraLayout::LoraLayout(std::span<const WeightSpec> adaptable, int rank, int ranks, bool exact)
    : exact_(exact) {
  for (const WeightSpec& weight : adaptable) {
    if (weight.segments.empty()) continue;
    Layer layer{.index = layer_count_++, .parts = {static_cast<int>(parts_.size()), 0}};
    int output = 0;
    for (const Segment& segment : weight.segments) {
      Range rows = segment.kept;
      if (exact && weight.unit > 0) {
        rows = deal(segment.outputs, kLoraPanel, rank, ranks);
        output = rows.first;
      }
      if (layer.parts.count == 0 || parts_.back().module != segment.name) {
        parts_.push_back({segment.name, layer.index, weight.kept_inputs, {}, {output, 0}});
        ++layer.parts.count;
      }
      Part& part = parts_.back();
      part.rows.push_back(rows);
      part.outputs.count += rows.count;
      output += rows.count;
      layer.widest = std::max(layer.widest, part.outputs.count);
    }
    most_parts_ = std::max(most_parts_, layer.parts.count);
    layers_[weight.role].emplace(weight.segments.front().name, layer);
  }
}

const LoraLayout::Layer& LoraLayout::layer_of(const WeightSpec& weight) const {
  return layers_.at(weight.role).at(weight.segments.front().name);
}

size_t LoraLayout::table_bytes() const {
  return round_up(parts_.size() * sizeof(LoraPart), kAlignment);
}

size_t LoraLayout::a_bytes(const Part& part, int rank, DType type) {
  return size_of(type) * round_up(rank, kLoraRankStep) *
         round_up(part.inputs.count, kLoraInputStep);
}

size_t LoraLayout::b_bytes(const Part& part, int rank, DType type) {
  return size_of(type) * round_up(rank, kLoraRankStep) * round_up(part.outputs.count, kLoraPanel);
}

size_t LoraLayout::slot_bytes(int rank, DType type) const {
  size_t bytes = table_bytes();
  for (const Part& part : parts_) bytes += a_bytes(part, rank, type) + b_bytes(part, rank, type);
  return round_up(bytes, kAlignment);
}

Rows apply_adapted(const BlockStep& step, const Linear& linear, const Rows& in,
                   const Activations& space) {
  const Rows out = linear.apply(step.backend, in, space);
  add_adapters(step, linear.spec(), in, out);
  return out;
}

void apply_adapted(const BlockStep& step, const Linear& linear, const Rows& in, const Rows& out) {
  linear.apply(step.backend, in, out);
  add_adapters(step, linear.spec(), in, out);
}

void apply_partial_adapted(const BlockStep& step, const Linear& linear, const Rows& in,
                           const Rows& sum, bool accumulates) {
  linear.apply_partial(step.backend, in, sum, accumulates);
  add_adapters(step, linear.spec(), in, sum);
}

}  // namespace lockstep
