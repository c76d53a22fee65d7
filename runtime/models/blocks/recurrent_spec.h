#pragma once

#include "runtime/models/blocks/specs.h"

namespace lockstep {

/// What the blocks that keep a recurrent state share. See `StateKernels`.
struct RecurrentSpec {
  int value_heads = 0;
  int key_heads = 0;  ///< Each serves a run of value heads.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  ///< Of the convolution.
  std::string norm;
  std::string post_norm;
  std::string module;  ///< The block's tensors have their usual names under this.

  std::string sizes() const {
    return fmt::format("{} {} {} {} {}", value_heads, key_heads, key_dim, value_dim, taps);
  }
};

}  // namespace lockstep
