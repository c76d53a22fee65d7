#pragma once

#include <limits>

#include "runtime/models/blocks/recurrent_spec.h"

namespace lockstep {

/// Mamba 2. Its groups are the key heads, and its state size is theirs.
struct MambaSpec : RecurrentSpec {
  bool bias = false;  ///< Of the two projections.
  bool conv_bias = true;
  float least_step = 0;
  float most_step = std::numeric_limits<float>::infinity();

  std::string numbers() const {
    return fmt::format("mamba {} {} {} {} {}", sizes(), bias, conv_bias, least_step, most_step);
  }
};

std::unique_ptr<Block> make_block(const MambaSpec& spec, const BlockSite& site);

}  // namespace lockstep
