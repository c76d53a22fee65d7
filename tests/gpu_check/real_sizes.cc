// Checks the kernels on GPU 0 at the sizes of Llama 3's 8B and 70B models and of DeepSeek V3.2,
// against float64. Work is split in other ways there than at the sizes of the operator suite.
//
//     real_sizes [WORD]    runs the cases whose names hold the word

#include <fmt/core.h>

#include <string_view>
#include <type_traits>

#include "kernels/check/attention_check.h"
#include "kernels/check/expert_checks.h"
#include "kernels/check/latent_checks.h"
#include "kernels/check/layer_checks.h"
#include "kernels/check/sample_check.h"
#include "kernels/check/stored_checks.h"
#include "kernels/cuda/module.h"

namespace lockstep {
namespace {

constexpr int kHidden = 4096;
constexpr int kMlp = 14336;
constexpr int kVocabulary = 128256;

bool all_pass(Backend& backend, std::string_view word) {
  bool passed = true;
  const auto run = [&]<typename Case>(const std::string& name,
                                      CheckResult (*check)(Backend&, const Case&),
                                      const std::type_identity_t<Case>& shape) {
    if (name.find(word) == std::string::npos) return;
    const CheckResult result = check(backend, shape);
    fmt::print("{}: {}\n", name, result.passed() ? "ok" : "FAILED: " + result.failure);
    std::fflush(stdout);
    passed = passed && result.passed();
  };
  run("norm", check_add_norm, {.rows = 33, .width = 2 * kHidden});
  run("activation", check_activate, {.rows = 130, .width = kMlp});
  run("rotary angles", check_rotary_angles, {.tokens = 512, .pairs = 64, .max_position = 131072});
  run("rotary and cache write", check_rotate_and_cache,
      {.tokens = 130, .group = 4, .kv_heads = 8, .head_dim = 128, .pairs = 64});
  run("logits", check_matmul,
      {.rows = 2, .inputs = kHidden, .outputs = kVocabulary / 16, .float32_out = true});
  // The reference takes a second for each billion terms, which limits the outputs.
  for (const auto& [name, type] :
       {std::pair("bfloat16", Quantization::none), std::pair("int8", Quantization::int8),
        std::pair("int4", Quantization::int4)}) {
    run(fmt::format("{} product, 1 row", name), check_matmul,
        {.rows = 1, .inputs = kHidden, .outputs = 6144, .quantization = type});
    run(fmt::format("{} product, 32 rows", name), check_matmul,
        {.rows = 32, .inputs = kMlp, .outputs = 1024, .unit = 128, .quantization = type});
    run(fmt::format("{} product, 512 rows", name), check_matmul,
        {.rows = 512, .inputs = kHidden, .outputs = 768, .quantization = type});
  }
  for (const auto& [name, form] : kStoredForms) {
    run(fmt::format("{} product, 1 row", name), check_stored_matmul,
        {form, {0, 1}, {0, 512}, {0, kHidden}});
    run(fmt::format("{} product, 32 rows", name), check_stored_matmul,
        {form, {0, 32}, {0, 128}, {kMlp, kMlp}, 128});
    run(fmt::format("{} product, 512 rows", name), check_stored_matmul,
        {form, {0, 512}, {0, 128}, {0, kHidden}});
  }
  for (const auto& [name, group] :
       {std::pair("block", 128), std::pair("channel", WeightForm::kWholeRow)}) {
    for (const int rows : {1, 515}) {
      run(fmt::format("FP8 activations by {}, a batch of {}", name, rows), check_stored_matmul,
          {.form = {Quantization::fp8, ScaleType::float32, group},
           .rows = {0, rows},
           .outputs = {0, 320},
           .inputs = {0, kHidden},
           .shared_rows = group == 128 ? 128 : 1,
           .fp8_activations = true});
    }
  }
  // One rank of eight holds so much of a DeepSeek expert. The last is of floats.
  for (const int tokens : {1, 20}) {
    run(fmt::format("experts, a batch of {}", tokens), check_experts,
        {.tokens = tokens,
         .size = 7168,
         .widths = {256, 256, 256},
         .per_token = 3,
         .forms = {kStoredForms[0].form, kStoredForms[5].form}});
  }
  // One rank of eight holds such heads of the 70B model.
  const auto attention = [](std::vector<SequenceShape> sequences) {
    return AttentionCase{
        .sequences = std::move(sequences), .query_heads = 8, .group = 8, .head_dim = 128};
  };
  run("decode attention, 32,768 keys", check_attention, attention({{1, 32768}, {1, 100}}));
  run("decode attention, 128 requests", check_attention,
      attention(std::vector<SequenceShape>(128, {1, 600})));
  run("prefill attention, 1,024 tokens", check_attention, attention({{1024, 1024}}));
  run("prefill attention, 8,192 keys", check_attention, attention({{1, 3000}, {96, 8192}}));
  // And such heads of DeepSeek V3.2.
  run("latent attention", check_attention,
      {.sequences = {{1, 8192}, {24, 600}}, .query_heads = 16, .group = 128, .head_dim = 576});
  run("product for each head", check_multiply_heads,
      {.tokens = 130, .heads = 16, .inputs = 512, .outputs = 128});
  run("sparse indexer", check_choose_keys,
      {.sequences = {{1, 32768}, {8, 2052}}, .heads = 64, .head_dim = 128, .limit = 2048});
  run("sampling", check_sample, random_sample_case(12, kVocabulary, 1));
  return passed;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  try {
    const auto backend = lockstep::load_cuda_kernels().make_backend({});
    return lockstep::all_pass(*backend, argc > 1 ? argv[1] : "") ? 0 : 1;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
