#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/delta_net_spec.h"

namespace lockstep {

std::unique_ptr<Block> make_block(const DeltaNetSpec& /*spec*/, const BlockSite& /*site*/) {
  return {};
}

}  // namespace lockstep
