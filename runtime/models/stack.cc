#include "runtime/models/stack.h"

#include <numeric>
#include <utility>

namespace lockstep {
namespace {

/// With fewer, the products of half of them would leave part of a GPU idle.
constexpr int kLeastTokensToOverlap = 1024;

/// Moves the kept tokens' rows to the front. They go by way of memory that is not in use, since a
/// device may copy rows in any order.
Rows gather_kept(const BlockStep& step, Rows rows, const Activations& spare) {
  const auto count = static_cast<int>(step.input.kept->size());
  const size_t bytes = rows.width * size_of(rows.dtype);
  void* gathered = spare.first(0).data;
  step.backend.copy_rows({.from = rows.data,
                          .from_pitch = pitch_of(rows),
                          .index = step.input.kept->data(),
                          .to = gathered,
                          .to_pitch = bytes,
                          .count = count,
                          .bytes = bytes});
  step.backend.copy_rows({.from = gathered,
                          .from_pitch = bytes,
                          .to = rows.data,
                          .to_pitch = pitch_of(rows),
                          .count = count,
                          .bytes = bytes});
  rows.count = count;
  return rows;
}

/// As many layers as the budget pays for, spread evenly. They are the same on any rank count.
std::vector<bool> choose_precise_layers(const StackSpec& spec, BlockSite site) {
  std::vector<bool> chosen(spec.layers.size());
  if (site.shard.format.quantization != Quantization::int4) return chosen;
  site.shard = {.format = site.shard.format};
  const auto bytes_of = [&](const LayerSpec& layer, bool precise) {
    site.precise = precise;
    uint64_t bytes = 0;
    for (const BlockSpec& block : layer.blocks)
      std::visit([&](const auto& one) { bytes += make_block(one, site)->needs().weight_bytes; },
                 block);
    return static_cast<double>(bytes);
  };
  std::vector<double> costs;
  double budget = 0;
  for (const LayerSpec& layer : spec.layers) {
    const double bytes = bytes_of(layer, false);
    costs.push_back(bytes_of(layer, true) - bytes);
    budget += kPreciseBudget * bytes;
  }
  const double total = std::reduce(costs.begin(), costs.end());
  double passed = 0;
  double spent = 0;
  for (size_t i = 0; i < costs.size(); ++i) {
    chosen[i] = spent * total <= passed * budget && spent + costs[i] <= budget;
    passed += costs[i];
    if (chosen[i]) spent += costs[i];
  }
  return chosen;
}

}  // namespace

Stack::Stack(const ModelSpec& model, const StackSpec& spec, const Shard& shard)
    : model_(model), decodes_(&spec == &model.decoder) {
  BlockSite site{shard, model.hidden_size, model.norm, model.transposed, !decodes_, spec.prefix};
  const Residual residual = model.residual;
  const auto layers = static_cast<int>(spec.layers.size());
  const Range own = shard.layers.value_or(Range{0, layers});
  // Other stages' blocks are made too, since the joins follow from them, and then dropped.
  size_t number = 0;
  std::vector<size_t> joins_before_layer;
  Join next;
  const auto add_block = [&](const auto& block_spec, bool beside) {
    const std::string norm = site.full(block_spec.norm);
    if (!beside && residual != Residual::post_norm)
      add_join(next, norm, residual == Residual::from_norm);
    site.cache = shard.first_cache + static_cast<int>(needs_.caches.size());
    site.counter = needs_.counters;
    site.route = needs_.routes;
    std::unique_ptr<Block> made = make_block(block_spec, site);
    const Block& block = *made;
    if (joins_before_layer.size() == number) joins_before_layer.push_back(joins_.size());
    if (std::cmp_greater_equal(number, own.first) && std::cmp_less(number, own.end())) {
      stages_.push_back({joins_.size(), std::move(made)});
      needs_.add(block.needs());
      if (block.needs().all_tokens) last_whole_ = stages_.size() - 1;
    }
    next.adds = true;
    next.update_norm = site.full(block_spec.post_norm);
    if (!block.out_bias().empty()) next.biases.push_back(block.out_bias());
    if (residual == Residual::post_norm) add_join(next, norm, true);
  };

  if (!spec.embedding_norm.empty()) add_join(next, spec.embedding_norm, true);
  const std::vector<bool> precise = choose_precise_layers(spec, site);
  for (const LayerSpec& layer : spec.layers) {
    number = &layer - spec.layers.data();
    site.prefix = fmt::format("{}.{}.", spec.prefix, spec.first_number + number);
    site.precise = precise[number];
    for (const BlockSpec& block : layer.blocks) {
      const bool beside = residual == Residual::side_by_side && &block != layer.blocks.data();
      std::visit([&](const auto& block_spec) { add_block(block_spec, beside); }, block);
    }
    next.scalar = site.full(layer.scalar);
  }
  if (!spec.final_norm.empty()) add_join(next, spec.final_norm, false);

  joins_before_layer.front() = 0;
  joins_before_layer.push_back(joins_.size());
  own_joins_ = Range::between(static_cast<int>(joins_before_layer[own.first]),
                              static_cast<int>(joins_before_layer[own.end()]));
  for (const Join& join : std::span(joins_).subspan(own_joins_.first, own_joins_.count)) {
    const int vectors =
        !join.norm.empty() + model.norm.centred + !join.biases.empty() + !join.update_norm.empty();
    needs_.weight_bytes += sizeof(float) * model.hidden_size * vectors;
  }
}

void Stack::add_join(Join& next, const std::string& norm, bool replaces) {
  next.norm = norm;
  next.replaces = replaces;
  joins_.push_back(std::exchange(next, {.adds = false}));
}

void Stack::load(const WeightLoader& loader) {
  for (const Stage& stage : stages_) stage.block->load(loader);
  for (Join& join : std::span(joins_).subspan(own_joins_.first, own_joins_.count))
    load(loader, join, decodes_ && &join == &joins_.back() ? model_.head_scale : 1);
}

void Stack::load(const WeightLoader& loader, Join& join, float gain) const {
  const int size = model_.hidden_size;
  const auto sum_of = [&](const std::vector<std::string>& names) {
    std::vector<float> sum(size);
    for (const std::string& name : names) {
      const std::vector<float> values = loader.floats(name, {size}, {0, size});
      for (int i = 0; i < size; ++i) sum[i] += values[i];
    }
    return names.empty() ? DeviceVector() : loader.upload(sum);
  };
  if (!join.scalar.empty()) join.residual_scale = loader.floats(join.scalar, {1}, {0, 1}).front();
  join.bias = sum_of(join.biases);
  join.update_weight = load_norm(loader, model_.norm, join.update_norm, size);
  join.weight = load_norm(loader, model_.norm, join.norm, size, gain);
  if (model_.norm.centred) join.norm_bias = sum_of({join.norm + ".bias"});
}

void Stack::forward(const BlockStep& step) const {
  const Workspace& space = step.space;
  int count = step.input.count;
  const size_t first_join = own_joins_.first;
  size_t joined = first_join;
  std::optional<Rows> total;
  bool summing_halves = false;
  const auto join_up_to = [&](size_t end) {
    if (end == first_join) return;  // The stage before has made them.
    if (std::exchange(summing_halves, false)) {
      step.lane->finish_oldest();
      step.lane->finish_oldest();
      total = space.sum.first(count);
    }
    const Rows update = total.value_or(space.sum.first(count));
    if (!total) all_reduce({step.backend, step.ranks}, update);
    if (joined == 0 && needs_.token_ids) {
      const int width = model_.hidden_size;
      step.backend.add_norm(
          {.update = update,
           .residual = space.residual.first(count),
           .first = true,
           .out = {space.carried.get(), space.normed.first(0).dtype, count, width, width}});
    }
    for (; joined < end; ++joined) apply(step, joined, update, {0, count});
  };
  for (const Stage& stage : stages_) {
    if (can_overlap(step, stage)) {
      if (!summing_halves || stage.block->needs().all_tokens) join_up_to(stage.joins_before);
      run_in_halves(step, stage, std::exchange(joined, stage.joins_before));
      summing_halves = true;
      continue;
    }
    const bool beside = stage.joins_before == joined && &stage != stages_.data();
    if (!beside) join_up_to(stage.joins_before);
    Rows mixed = stage.block->mix(step, space.normed.first(count));
    if (step.input.kept && &stage == &stages_[last_whole_]) {
      if (step.input.kept->empty()) return;
      // Even 16-bit sums have room for half of the tokens in float32.
      gather_kept(step, space.residual.first(0), space.sum);
      if (model_.residual == Residual::side_by_side)
        gather_kept(step, space.normed.first(0), space.sum);
      mixed = gather_kept(step, mixed, space.expanded);
      count = mixed.count;
    }
    stage.block->project(step, mixed, space.sum.first(count), beside);
    total = stage.block->total(step, count);
  }
  join_up_to(own_joins_.end());
}

bool Stack::can_overlap(const BlockStep& step, const Stage& stage) const {
  const StackInput& input = step.input;
  // An adapter takes all of the rows at once, and may have a sum of its own.
  if (step.lane == nullptr || input.lora || input.count < kLeastTokensToOverlap) return false;
  const bool has_prefill = input.groups.front().batch.max_query_len > 1;
  const bool has_all_rows = !input.kept || &stage < &stages_[last_whole_];
  return has_prefill && has_all_rows && model_.residual != Residual::side_by_side &&
         stage.block->takes_any_rows();
}

void Stack::run_in_halves(const BlockStep& step, const Stage& stage, size_t joined) const {
  const Block& block = *stage.block;
  const int count = step.input.count;
  const Rows normed = step.space.normed.first(count);
  const Rows sum = step.space.sum.first(count);
  const bool whole = block.needs().all_tokens;
  const Rows mixed = whole ? block.mix(step, normed) : Rows();
  for (const int index : {0, 1}) {
    const Range half = deal(count, 128, index, 2);
    if (joined < stage.joins_before) step.lane->finish_oldest();
    for (size_t join = joined; join < stage.joins_before; ++join) apply(step, join, sum, half);
    const Rows own = whole ? rows_in(mixed, half) : block.mix(step, rows_in(normed, half));
    block.project(step, own, rows_in(sum, half), false);
    step.lane->begin_beside([&] { all_reduce({step.backend, step.ranks}, rows_in(sum, half)); });
  }
}

void Stack::apply(const BlockStep& step, size_t index, Rows update, Range rows) const {
  const Join& join = joins_[index];
  update = rows_in(update, rows);
  if (!join.adds) update.data = nullptr;
  step.backend.add_norm({.update = update,
                         .bias = join.bias.get(),
                         .residual = rows_in(step.space.residual.first(0), rows),
                         .first = index == 0,
                         .weight = join.weight.get(),
                         .epsilon = model_.norm.epsilon,
                         .out = rows_in(step.space.normed.first(0), rows),
                         .centred = model_.norm.centred,
                         .norm_bias = join.norm_bias.get(),
                         .update_weight = join.update_weight.get(),
                         .replace_residual = join.replaces,
                         .update_scale = index == 0 ? model_.input_scale : model_.update_scale,
                         .residual_scale = join.residual_scale});
}

void Stack::remember_encoder(const BlockStep& step) const {
  for (const Stage& stage : stages_) {
    stage.block->remember_encoder(step, step.space.normed.first(step.input.count));
  }
}

}  // namespace lockstep
