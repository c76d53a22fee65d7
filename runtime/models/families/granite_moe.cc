#include "runtime/models/families/experts.h"

namespace lockstep::families {

ModelSpec granite_moe(const FamilyInput& input) {
  ModelSpec spec = granite(input);
  require_off(input.config, "mlp_bias");
  ExpertsSpec experts = read_experts(input.config, {8, 2, 11008, "intermediate_size"});
  experts.router.name = "block_sparse_moe.router.layer";
  experts.names.prefix = "block_sparse_moe.experts";
  experts.names.usually_fused = true;
  experts.names.fused_in = "block_sparse_moe.input_linear.weight";
  experts.names.fused_down = "block_sparse_moe.output_linear.weight";
  replace_mlps(spec, experts);
  return spec;
}

}  // namespace lockstep::families
