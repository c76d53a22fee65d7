#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/mamba_spec.h"

namespace lockstep {

std::unique_ptr<Block> make_block(const MambaSpec& /*spec*/, const BlockSite& /*site*/) {
  return {};
}

}  // namespace lockstep
