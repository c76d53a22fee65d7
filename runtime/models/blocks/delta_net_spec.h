#pragma once

#include "runtime/models/blocks/recurrent_spec.h"

namespace lockstep {

/// Qwen's gated delta-net.
struct DeltaNetSpec : RecurrentSpec {
  /// Its inputs are `in_proj_qkvz` and `in_proj_ba`, with each key head's parts together.
  bool fused_by_key_head = false;

  std::string numbers() const { return "delta-net " + sizes(); }
};

std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, const BlockSite& site);

}  // namespace lockstep
