#pragma once

#include <lockstep/export.h>
#include <lockstep/tokenizer.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// A full block has entered or left the prefix cache. A router can mirror the cache from these.
struct CacheEvent {
  enum class Kind { stored, evicted };

  Kind kind = Kind::stored;
  uint64_t hash = 0;            ///< Of the whole prefix that ends with this block.
  uint64_t parent_hash = 0;     ///< When stored. 0 for a prompt's first block.
  std::vector<TokenId> tokens;  ///< When stored. Embeddings and encoder inputs show as -1.
  std::string lora_name;        ///< When stored, if an adapter computed it.
};

/// Gets a step's events in order, on the thread that runs the engine, before that step's outputs.
using CacheEventSink = std::function<void(std::span<const CacheEvent> events)>;

/// The hash that events give each full block of this prompt, in a decoder-only model.
LOCKSTEP_API std::vector<uint64_t> prefix_hashes(std::span<const TokenId> prompt, int block_size,
                                                 std::string_view cache_salt = {});

}  // namespace lockstep
