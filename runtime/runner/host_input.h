#pragma once

// Checks what a host that owns the block tables passes in. Nothing here touches the cache.

#include <lockstep/runner.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/scheduling/step_plan.h"

namespace lockstep {

/// An `Input` without its padding.
class Unpadded {
 public:
  /// `name` is how messages call the input, which must outlive this.
  Unpadded(const Input& input, std::string name, const ModelInfo& model);

  const std::string& name() const { return name_; }
  int count() const { return static_cast<int>(tokens_.size()); }
  /// Where an index of `Chunk::logits_at` lies among the positions that are left.
  int place_of(int index) const;
  std::span<const TokenId> tokens() const { return tokens_; }
  std::span<const float> embeddings() const { return embeddings_; }

 private:
  std::string name_;
  int first_ = 0;
  std::vector<TokenId> tokens_;
  std::span<const float> embeddings_;
};

/// The slots that one call writes and reads.
class SlotLedger {
 public:
  explicit SlotLedger(const ModelInfo& model) : model_(model) {}

  /// A sequence that writes `input` from `position` on, and reads what it sees before that.
  void add_sequence(const Unpadded& input, int position, std::span<const BlockId> blocks);
  /// An encoder's keys, which this call writes or only reads.
  void add_cross(const Unpadded& owner, int length, std::span<const BlockId> blocks, bool writes);
  /// Throws if a slot is written twice, or written while it holds an encoder's keys.
  void check();

 private:
  struct Use {
    BlockId block = 0;
    int first_slot = 0;
    int end_slot = 0;
    bool writes = true;
    const Unpadded* owner = nullptr;
  };

  std::span<const BlockId> checked_table(const Unpadded& owner, const char* field,
                                         std::span<const BlockId> blocks, int first, int end) const;
  void add_uses(const Unpadded& owner, std::span<const BlockId> blocks, int first, int end,
                bool writes);

  const ModelInfo& model_;
  std::vector<Use> uses_;
};

/// Which of `longrope`'s two sets of factors turned the keys in each block.
class RopeLedger {
 public:
  explicit RopeLedger(const ModelInfo& model) : model_(model) {}

  bool is_short(const Chunk& chunk, const Unpadded& input) const;
  /// Throws if a chunk would read keys of the other kind. Otherwise notes what they all write.
  /// Their tables have been checked.
  void add_step(std::span<const Chunk> chunks, std::span<const Unpadded> inputs);
  void add_copy(const BlockPair& copy);

 private:
  const ModelInfo& model_;
  std::map<BlockId, bool> short_;  ///< Of the blocks that have been written.
};

/// Throws unless the copies can run in any order.
void check_copies(std::span<const BlockPair> copies, const ModelInfo& model);

}  // namespace lockstep
