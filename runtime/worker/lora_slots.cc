#include "runtime/worker/lora_slots.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/fail.h"

namespace lockstep {

LoraSlots::LoraSlots(Backend& backend, const LoraStore& store, const Settings& settings)
    : backend_(backend),
      store_(store),
      max_rank_(round_up(settings.max_lora_rank, kLoraRankStep)),
      slot_bytes_(store.layout().slot_bytes(max_rank_, backend.traits().weight_type)),
      memory_(backend.allocate(slot_bytes_ * settings.max_loras, Memory::device)),
      buffer_(backend),
      slots_(settings.max_loras),
      changed_(store.layout().layers()),
      all_changed_(changed_.size(), 1) {
  const int rows = std::max(settings.max_batched_tokens, settings.max_encoder_tokens);
  // A layer whose product is in float64 has one part.
  const size_t widest = std::max(sizeof(float) * store.layout().most_parts(), sizeof(double));
  low_ = backend.allocate(widest * max_rank_ * rows, Memory::device);
  // For the decoder, its kept rows and the encoder. A tile has at least one row, or pads a replay.
  buffer_.reserve(3 * StepBuffer::bytes_for<LoraTile>(rows));
}

void LoraSlots::stage(const StepPlan& plan, uint64_t step, bool replays, StagedPlan& staged) {
  if (!replays && std::ranges::count(plan.loras, 0) == std::ssize(plan.loras)) return;
  ++uses_;
  // Those that are there come first, so that none of them loses its slot to another.
  for (Slot& slot : slots_) {
    if (slot.adapter != 0 && std::ranges::count(plan.loras, slot.adapter) > 0)
      slot.last_use = uses_;
  }
  buffer_.begin(step);
  const int rows = staged.decoder.count;
  place(plan.sequences[0], plan.loras, rows);
  decoder_ = batch_of(add_tiles(row_slots_, replays ? rows : 0));
  staged.decoder.lora = &decoder_;
  if (staged.decoder.kept) {
    kept_slots_.clear();
    for (const int32_t row : plan.logit_rows) kept_slots_.push_back(row_slots_[row]);
    decoder_.kept_tiles = add_tiles(kept_slots_, 0);
  }
  if (staged.encoder.count > 0) {
    place(plan.encoder_sequences, plan.encoder_loras, staged.encoder.count);
    encoder_ = batch_of(add_tiles(row_slots_, 0));
    staged.encoder.lora = &encoder_;
  }
  buffer_.upload();

  std::ranges::fill(changed_, 0);
  for (const Slot& slot : slots_) {
    if (slot.last_use != uses_) continue;
    for (const int layer : store_.at(slot.adapter).layers) changed_[layer] = 1;
  }
  if (replays) decoder_.changed = all_changed_;
}

// The copy is queued after the steps that read what the slot held.
int32_t LoraSlots::slot_of(int32_t adapter) {
  if (adapter == 0) return -1;
  auto slot = std::ranges::find(slots_, adapter, &Slot::adapter);
  if (slot == slots_.end()) {
    slot = std::ranges::min_element(slots_, {}, &Slot::last_use);
    if (slot->last_use == uses_) fail("a step has more adapters than --max-loras allows");
    const LoraStore::Adapter& stored = store_.at(adapter);
    backend_.upload(stored.memory.get(), &memory_[slot_bytes_ * (slot - slots_.begin())],
                    stored.bytes);
    *slot = {adapter, uses_};
  }
  return static_cast<int32_t>(slot - slots_.begin());
}

void LoraSlots::place(std::span<const SequenceSpan> sequences, std::span<const int32_t> adapters,
                      int rows) {
  row_slots_.assign(rows, -1);
  for (size_t index = 0; index < sequences.size(); ++index) {
    const SequenceSpan& sequence = sequences[index];
    std::fill_n(&row_slots_[sequence.first_row], sequence.query_len, slot_of(adapters[index]));
  }
}

std::span<const LoraTile> LoraSlots::add_tiles(std::span<const int32_t> row_slots, size_t least) {
  order_.resize(row_slots.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int32_t row) { return std::pair(row_slots[row], row); });
  tiles_.clear();
  for (const int32_t row : order_) {
    const int32_t slot = row_slots[row];
    if (tiles_.empty() || tiles_.back().slot != slot || tiles_.back().count == kLoraTileRows)
      tiles_.push_back({.slot = slot});
    LoraTile& tile = tiles_.back();
    tile.rows[tile.count++] = row;
  }
  tiles_.resize(std::max(tiles_.size(), least));
  return {buffer_.add_copy(tiles_), tiles_.size()};
}

LoraBatch LoraSlots::batch_of(std::span<const LoraTile> tiles) const {
  return {.layout = &store_.layout(),
          .changed = changed_,
          .args = {.slots = memory_.get(),
                   .slot_bytes = slot_bytes_,
                   .weight_type = backend_.traits().weight_type,
                   .tiles = tiles.data(),
                   .tile_count = static_cast<int>(tiles.size()),
                   .max_rank = max_rank_,
                   .low = {.data = low_.get()}}};
}

}  // namespace lockstep
