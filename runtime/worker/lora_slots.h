#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/worker/lora_store.h"
#include "runtime/worker/step_inputs.h"

namespace lockstep {

/// Device memory for the adapters of one step. An adapter that is not there takes the slot that has
/// gone unused the longest. No bits depend on the slot, so each rank chooses for itself.
class LoraSlots {
 public:
  LoraSlots(Backend& backend, const LoraStore& store, const Settings& settings);

  /// Queues the copies that a step needs, and gives its stacks their `lora`, which lasts until the
  /// next call. For a replay they have one with or without adapters, and it depends only on the
  /// number of rows.
  void stage(const StepPlan& plan, uint64_t step, bool replays, StagedPlan& staged);

 private:
  struct Slot {
    int32_t adapter = 0;
    uint64_t last_use = 0;
  };

  /// Makes sure that the adapter is in a slot, and counts it as in this step. -1 for none.
  int32_t slot_of(int32_t adapter);
  /// Fills `row_slots_`.
  void place(std::span<const SequenceSpan> sequences, std::span<const int32_t> adapters, int rows);
  /// Uploads at least `least` tiles, for rows that have these slots.
  std::span<const LoraTile> add_tiles(std::span<const int32_t> row_slots, size_t least);
  LoraBatch batch_of(std::span<const LoraTile> tiles) const;

  Backend& backend_;
  const LoraStore& store_;
  int max_rank_;
  size_t slot_bytes_;
  Buffer memory_;
  Buffer low_;
  StepBuffer buffer_;
  std::vector<Slot> slots_;
  uint64_t uses_ = 0;
  std::vector<char> changed_;
  std::vector<char> all_changed_;
  LoraBatch decoder_;
  LoraBatch encoder_;

  // Kept for their memory.
  std::vector<int32_t> row_slots_;
  std::vector<int32_t> kept_slots_;
  std::vector<int32_t> order_;
  std::vector<LoraTile> tiles_;
};

}  // namespace lockstep
