#pragma once

#include "runtime/models/blocks/specs.h"

namespace lockstep {

struct ExpertsSpec {
  std::string norm;
  std::string post_norm;

  std::string numbers() const { return norm; }
};

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, const BlockSite& site);

}  // namespace lockstep
