#include "kernels/check/self_check.h"

#include <fmt/format.h>

#include "kernels/check/attention_check.h"
#include "kernels/check/layer_checks.h"
#include "kernels/check/sample_check.h"

namespace lockstep {

std::vector<CheckResult> check_kernels(Backend& backend) {
  SelfCheck run{backend};
  run("embed", check_embed, {.tokens = 14, .table_rows = 50, .width = 72, .first_token = 10});
  run("add and norm", check_add_norm, {.rows = 5, .width = 200, .bias = true});
  run("scaled add", check_add_norm,
      {.rows = 3,
       .width = 200,
       .no_norm = true,
       .narrow_update = true,
       .update_scale = 0.25F,
       .residual_scale = 1.5F});
  run("matmul", check_matmul, {.rows = 19, .inputs = 136, .outputs = 88, .bias = true});
  run("sharded matmul", check_matmul, {.rows = 3, .inputs = 200, .outputs = 72, .unit = 64});
  for (const auto& [name, type] :
       {std::pair("int8", Quantization::int8), std::pair("int4", Quantization::int4)}) {
    run(fmt::format("{} embed", name), check_embed,
        {.tokens = 14, .table_rows = 50, .width = 64, .first_token = 10, .quantization = type});
    // A GPU splits a long sum, and joins the parts of a few rows in a way of their own.
    run(fmt::format("{} matmul, decode", name), check_matmul,
        {.rows = 2, .inputs = 1056, .outputs = 40, .bias = true, .quantization = type});
    run(fmt::format("{} matmul, prefill", name), check_matmul,
        {.rows = 19, .inputs = 1056, .outputs = 40, .unit = 128, .quantization = type});
  }
  check_stored_forms(run);
  run("activation", check_activate, {.rows = 4, .width = 136});
  run("rotary angles", check_rotary_angles, {.tokens = 6, .pairs = 32});
  run("rotary and cache write", check_rotate_and_cache, {.tokens = 5});
  run("norms across heads", check_rotate_and_cache,
      {.tokens = 5, .head_norms = true, .across_heads = true});
  run("norms of each head", check_rotate_and_cache,
      {.tokens = 5, .head_norms = true, .value_norm = true, .query_growth = 0.3F});
  run("prefill attention", check_attention, {.sequences = {{40, 40}, {21, 90}}});
  run("decode attention", check_attention, {.sequences = {{1, 7}, {1, 700}}, .head_dim = 128});
  run("attention with every score option", check_attention,
      {.sequences = {{1, 90}, {20, 70}},
       .head_dim = 80,
       .layout = CacheOrder::head_major,
       .softcap = 3,
       .slopes = Slopes::per_head,
       .bias_radius = 8,
       .window_left = 50,
       .mask_type = DType::uint8,
       .log_sum_exp = true});
  run("attention over an FP8 cache", check_attention,
      {.sequences = {{1, 90}, {20, 70}}, .cache_type = DType::fp8_e4m3});
  run("row copy", check_copy_rows, {.count = 5, .bytes = 200, .indexed = true});
  run("block copy", check_copy_blocks, {.layers = 2, .copies = 3, .block_bytes = 1024});
  run("sampling", check_sample, random_sample_case(12, 1000, 1));
  check_expert_kernels(run);
  check_state_kernels(run);
  check_latent_kernels(run);
  return std::move(run.results);
}

}  // namespace lockstep
