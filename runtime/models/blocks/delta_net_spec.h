#pragma once

#include "runtime/models/blocks/specs.h"

namespace lockstep {

struct DeltaNetSpec {
  std::string norm;
  std::string post_norm;

  std::string numbers() const { return norm; }
};

std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, const BlockSite& site);

}  // namespace lockstep
