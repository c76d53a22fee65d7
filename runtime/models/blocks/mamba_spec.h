#pragma once

#include "runtime/models/blocks/specs.h"

namespace lockstep {

struct MambaSpec {
  std::string norm;
  std::string post_norm;

  std::string numbers() const { return norm; }
};

std::unique_ptr<Block> make_block(const MambaSpec& spec, const BlockSite& site);

}  // namespace lockstep
