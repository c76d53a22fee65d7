#pragma once

#include "runtime/models/blocks/experts_spec.h"

namespace lockstep {

/// Gemma 4's experts, beside its MLP. Each of the two has its own `post_norm` before they are
/// added.
struct MlpAndExpertsSpec {
  std::string norm;
  std::string post_norm;
  MlpSpec mlp;
  ExpertsSpec experts;

  std::string numbers() const { return mlp.numbers() + " and " + experts.numbers(); }
};

std::unique_ptr<Block> make_block(const MlpAndExpertsSpec& spec, const BlockSite& site);

}  // namespace lockstep
