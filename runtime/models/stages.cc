#include "runtime/models/stages.h"

#include <algorithm>
#include <limits>

#include "core/dtype.h"
#include "core/fail.h"
#include "runtime/models/draft_spec.h"
#include "runtime/models/model.h"

namespace lockstep {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

/// A place between two layers.
struct Boundary {
  double bytes = 0;  ///< Of the weights before it.
  int caches = 0;    ///< Of keys, before it.
  bool can_cut = true;
};

std::vector<Boundary> find_boundaries(const ModelSpec& spec) {
  const BlockSite site{.hidden_size = spec.hidden_size, .norm = spec.norm};
  std::vector<Boundary> boundaries(1);
  for (const LayerSpec& layer : spec.decoder.layers) {
    Boundary after{boundaries.back().bytes, boundaries.back().caches};
    for (const BlockSpec& block : layer.blocks) {
      const Needs needs =
          std::visit([&](const auto& one) { return make_block(one, site)->needs(); }, block);
      after.bytes += static_cast<double>(needs.weight_bytes);
      after.caches += static_cast<int>(std::ranges::count(needs.caches, 0, &CacheNeed::state_size));
      // A layer stays with the one whose cache, or whose choice of keys, it reads.
      if (const auto* attention = std::get_if<AttentionSpec>(&block);
          attention && attention->reads_layer) {
        for (size_t index = *attention->reads_layer + 1; index < boundaries.size(); ++index)
          boundaries[index].can_cut = false;
      }
      const auto* latent = std::get_if<LatentAttentionSpec>(&block);
      if (latent && latent->indexer.shared) boundaries.back().can_cut = false;
    }
    boundaries.push_back(after);
  }
  // Every token of an answer passes through the head, and hardly any of a prompt.
  constexpr double kHeadShare = 0.5;
  boundaries.back().bytes += kHeadShare * static_cast<double>(size_of(site.shard.format.type)) *
                             spec.vocab_size * spec.hidden_size;
  if (spec.draft) {
    boundaries.back().bytes +=
        static_cast<double>(ModelShard(spec.draft->model, {}).needs.weight_bytes);
  }
  return boundaries;
}

}  // namespace

std::vector<Range> cut_into_stages(const ModelSpec& spec, int stages) {
  const auto layers = static_cast<int>(spec.decoder.layers.size());
  if (stages <= 1) return {Range{0, layers}};
  if (spec.encoder) {
    reject(
        "-pp is {}, but {} is an encoder-decoder, which has no pipeline stages; give the ranks to "
        "-tp",
        stages, spec.family);
  }
  const std::vector<Boundary> boundaries = find_boundaries(spec);
  // For each stage and end, the least sum of the stages' squared sizes, and where that one begins.
  std::vector<double> costs(layers + 1, kImpossible);
  costs[0] = 0;
  std::vector<std::vector<int>> starts;
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(layers + 1, kImpossible);
    std::vector<int>& start = starts.emplace_back(layers + 1);
    for (int end = 1; end <= layers; ++end) {
      for (int first = 0; first < end; ++first) {
        // A pool's blocks take their size from its keys, so every stage needs some.
        if (!boundaries[first].can_cut || boundaries[first].caches == boundaries[end].caches)
          continue;
        const double bytes = boundaries[end].bytes - boundaries[first].bytes;
        if (const double cost = costs[first] + bytes * bytes; cost < next[end]) {
          next[end] = cost;
          start[end] = first;
        }
      }
    }
    costs = std::move(next);
    if (costs[layers] == kImpossible) {
      reject(
          "-pp is {}, but this model's {} layers make at most {} stage(s), since each needs an "
          "attention layer, and layers that share keys stay together; lower it, and raise -tp",
          stages, layers, stage);
    }
  }
  std::vector<Range> cuts(stages);
  for (int stage = stages - 1, end = layers; stage >= 0; end = cuts[stage--].first)
    cuts[stage] = Range::between(starts[stage][end], end);
  return cuts;
}

}  // namespace lockstep
