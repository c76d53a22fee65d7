#include "runtime/models/model.h"

#include "kernels/expert_kernels.h"
#include "runtime/models/draft_spec.h"

namespace lockstep {
namespace {

WeightSpec table(const std::string& name, int rows, int width, const Shard& shard, Role role) {
  return {.segments = {{name, rows, deal(rows, kVocabularyUnit, shard.rank, shard.ranks)}},
          .inputs = width,
          .kept_inputs = {0, width},
          .role = role};
}

/// Tokenizers number tokens roughly by how common they are, so the first rows get the extra bits.
WeightSpec vocabulary_table(const std::string& name, const ModelSpec& spec, const Shard& shard,
                            Role role) {
  WeightSpec weight = table(name, spec.vocab_size, spec.hidden_size, shard, role);
  constexpr double kGrowthToInt8 = 4 / 4.5;
  const auto units =
      static_cast<int>(kPreciseBudget / kGrowthToInt8 * spec.vocab_size / kVocabularyUnit);
  const int end = units * kVocabularyUnit;
  const Range own = weight.segments.front().kept;
  weight.segments.front().precise = own.first < end;
  if (own.first < end && end < own.end()) {
    weight.segments.front().kept = Range::between(own.first, end);
    weight.segments.push_back({name, spec.vocab_size, Range::between(end, own.end())});
  }
  return weight;
}

Activations make_sum(RankContext rank, int max_tokens, int width) {
  const DType type = rank.backend.traits().partial_type;
  const size_t bytes = size_of(type) * max_tokens * width;
  Buffer memory = rank.lane != nullptr ? rank.lane->allocate_sums(bytes) : nullptr;
  return {memory ? std::move(memory) : rank.backend.allocate(bytes, Memory::device), type, width};
}

Workspace make_workspace(RankContext rank, const ModelShard& shard, int max_tokens) {
  Backend& backend = rank.backend;
  const DType type = backend.traits().activation_type;
  const int hidden = shard.spec.hidden_size;
  Workspace space{.sum = make_sum(rank, max_tokens, hidden),
                  .residual = Activations(backend, DType::float32, max_tokens, hidden),
                  .normed = Activations(backend, type, max_tokens, hidden),
                  .expanded = Activations(backend, type, max_tokens, shard.needs.expanded_width),
                  .mixed = Activations(backend, type, max_tokens, shard.needs.mixed_width)};
  space.scratch = backend.allocate(shard.needs.scratch_bytes, Memory::device);
  space.carried = backend.allocate(shard.needs.carried_bytes, Memory::device);
  space.counters = upload(backend, std::vector<std::byte>(shard.needs.counters * sizeof(uint32_t)));
  for (const RotarySpec& rotary : shard.spec.rotaries) {
    space.angles.emplace_back(backend, DType::float32,
                              (rotary.short_context > 0 ? 3 : 1) * max_tokens,
                              2 * static_cast<int>(rotary.frequencies.size()));
  }
  return space;
}

}  // namespace

ModelShard::Side::Side(const ModelSpec& model, const StackSpec& spec, const Shard& shard)
    : stack(model, spec, shard) {
  if (spec.positions.empty() || shard.layers.value_or(Range()).first > 0) return;
  positions = table(spec.positions, model.context + model.position_offset, model.hidden_size, shard,
                    Role::plain);
}

ModelShard::ModelShard(const ModelSpec& spec, const Shard& shard)
    : spec(spec),
      embeds(!shard.layers || shard.layers->first == 0),
      predicts(!shard.layers || shard.layers->end() == std::ssize(spec.decoder.layers)),
      vocabulary{
          .embedding = vocabulary_table(spec.embedding.front(), spec, shard, Role::embedding),
          .embedding_scale = spec.embedding_scale,
          .head_bias = spec.head_bias,
          .head_softcap = spec.head_softcap},
      flops_per_logit_row(2 * static_cast<double>(vocabulary.embedding.kept_elements())) {
  needs = sides.emplace_back(spec, spec.decoder, shard).stack.needs();
  if (spec.encoder) {
    const Needs& encoder = sides.emplace_back(spec, *spec.encoder, shard).stack.needs();
    needs.add({.weight_bytes = encoder.weight_bytes,
               .expanded_width = encoder.expanded_width,
               .mixed_width = encoder.mixed_width,
               .adaptable = encoder.adaptable});
  }
  for (const Side& side : sides) {
    if (side.positions) needs.weight_bytes += side.positions->kept_bytes(shard.format);
  }
  if (spec.mtp) {
    const uint64_t input_bytes = MtpInput::weight_bytes(spec, shard);
    needs.bytes_per_step += static_cast<double>(input_bytes);
    needs.weight_bytes += input_bytes;
    if (spec.mtp->own_embedding)
      needs.weight_bytes += vocabulary.embedding.kept_bytes(shard.format);
    return;
  }
  if (const auto own = predicts && spec.draft ? spec.draft->shard_beside(shard) : std::nullopt) {
    const Needs draft = ModelShard(spec.draft->model, *own).needs;
    needs.add({.weight_bytes = draft.weight_bytes, .caches = draft.caches});
    needs.draft_caches = static_cast<int>(draft.caches.size());
  }
  if (!embeds && !predicts) return;
  if (!predicts) vocabulary.head_bias.clear();
  if (predicts && !spec.tied_embeddings) {
    const WeightSpec head = vocabulary_table(spec.head, spec, shard, Role::head);
    // A stage that embeds nothing holds only the head, as if the two were tied.
    (embeds ? vocabulary.head.emplace() : vocabulary.embedding) = head;
  }
  const uint64_t table_bytes = vocabulary.embedding.kept_bytes(shard.format);
  const uint64_t head_bytes = vocabulary.head ? vocabulary.head->kept_bytes(shard.format) : 0;
  needs.weight_bytes += table_bytes + head_bytes;
  if (predicts)
    needs.bytes_per_step += static_cast<double>(vocabulary.head ? head_bytes : table_bytes);
}

Model::Model(RankContext rank, const ModelSpec& spec, const Shard& shard,
             const WeightLoader& loader, const Model* target)
    : rank_(rank),
      shard_(spec, shard),
      space_(make_workspace(rank, shard_, shard.max_tokens)),
      picked_(rank.backend, rank.backend.traits().activation_type,
              rank.backend.traits().max_logit_rows, shard_.spec.hidden_size),
      target_(target) {
  if (spec.mtp ? spec.mtp->own_embedding : shard_.embeds || shard_.predicts)
    vocabulary_.emplace(rank, loader, shard_.vocabulary);
  if (spec.mtp) mtp_.emplace(spec, shard, loader);
  if (shard.records_routes && shard.rank == 0 && shard_.needs.routes > 0) {
    const auto words = static_cast<int>(shard_.needs.routes * sizeof(ExpertChoice) / sizeof(float));
    space_.routes.emplace(rank.backend, DType::float32, shard.max_tokens, words, 1);
  }
  for (ModelShard::Side& side : shard_.sides) {
    side.stack.load(loader);
    positions_.push_back(side.positions ? loader.matrix(*side.positions) : nullptr);
  }
  for (const RotarySpec& rotary : shard_.spec.rotaries) {
    frequencies_.push_back(loader.upload(rotary.frequencies));
    short_frequencies_.push_back(loader.upload(rotary.short_frequencies));
  }
}

void Model::run(size_t side, const StackInput& input, EmbeddedRuns given,
                const BlockPool& pool) const {
  const Rows sum = space_.sum.first(input.count);
  if (shard_.embeds) {
    (vocabulary_ ? vocabulary_ : target_->vocabulary_)
        ->embed(rank_, input.tokens, input.previous_tokens, sum);
  }
  if (mtp_) mtp_->apply(rank_, space_, input.count);
  const size_t pitch = pitch_of(sum);
  for (const EmbeddedRun& run : given) {
    rank_.backend.copy_rows({.from = run.values,
                             .from_pitch = pitch,
                             .to = static_cast<std::byte*>(sum.data) + run.rows.first * pitch,
                             .to_pitch = pitch,
                             .count = run.rows.count,
                             .bytes = pitch});
  }
  if (const auto& learned = shard_.sides[side].positions) {
    rank_.backend.embed(
        {.table = positions_[side].get(),
         .first_token = learned->segments.front().kept.first - shard_.spec.position_offset,
         .tokens = input.positions,
         .out = sum,
         .accumulate = true});
  }
  for (size_t index = 0; index < frequencies_.size(); ++index) compute_angles(index, input);
  shard_.sides[side].stack.forward({rank_.backend, rank_.ranks, space_, pool, input, rank_.lane});
}

std::vector<Rows> Model::passed_on() const {
  std::vector<Rows> arrays{space_.residual.first(0), space_.normed.first(0)};
  const int width = shard_.spec.hidden_size;
  if (shard_.needs.token_ids)
    arrays.push_back({space_.carried.get(), arrays.back().dtype, 0, width, width});
  return arrays;
}

void Model::compute_angles(size_t index, const StackInput& input) const {
  const RotarySpec& rotary = shard_.spec.rotaries[index];
  const auto compute = [&](const DeviceVector& frequencies, const Rows& out) {
    rank_.backend.rotary_angles({.positions = input.positions,
                                 .frequencies = frequencies.get(),
                                 .scale = rotary.scale,
                                 .out = out});
  };
  const Rows angles = space_.angles[index].first(input.count);
  if (rotary.short_context == 0) return compute(frequencies_[index], angles);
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

void Model::encode(const StackInput& input, EmbeddedRuns given, const BlockPool& pool) const {
  run(1, input, given, pool);
  shard_.sides[0].stack.remember_encoder({rank_.backend, rank_.ranks, space_, pool, input});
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
  return (mtp_ ? target_->vocabulary_ : vocabulary_)->logits(rank_, picked);
}

}  // namespace lockstep
