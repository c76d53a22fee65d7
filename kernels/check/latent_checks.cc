#include "kernels/check/attention_check.h"
#include "kernels/check/self_check.h"

namespace lockstep {

void check_latent_kernels(SelfCheck& run) {
  run("attention with sinks", check_attention,
      {.sequences = {{1, 300}, {20, 30}}, .head_dim = 32, .sinks = 8});
  run("attention with wide heads", check_attention,
      {.sequences = {{1, 260}, {9, 20}}, .query_heads = 2, .head_dim = 512});
}

}  // namespace lockstep
