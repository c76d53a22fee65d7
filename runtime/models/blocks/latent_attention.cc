#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/latent_attention_spec.h"

namespace lockstep {

std::unique_ptr<Block> make_block(const LatentAttentionSpec& /*spec*/, const BlockSite& /*site*/) {
  return {};
}

}  // namespace lockstep
