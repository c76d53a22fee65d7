#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/experts_spec.h"

namespace lockstep {

std::unique_ptr<Block> make_block(const ExpertsSpec& /*spec*/, const BlockSite& /*site*/) {
  return {};
}

}  // namespace lockstep
