#include "runtime/models/families/registry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "runtime/models/families/families.h"

namespace lockstep {
namespace {

/// Stored batches know these by their numbers, and all others by their configs. See `stamps_of`.
constexpr std::array kFirstFamilies = {
    Family{"llama", "LlamaForCausalLM", families::llama},
    Family{"mistral", "MistralForCausalLM", families::mistral},
    Family{"qwen2", "Qwen2ForCausalLM", families::qwen2},
    Family{"qwen3", "Qwen3ForCausalLM", families::qwen3},
    Family{"gemma", "GemmaForCausalLM", families::gemma},
    Family{"gemma2", "Gemma2ForCausalLM", families::gemma2},
    Family{"gemma3_text", "Gemma3ForCausalLM", families::gemma3},
    Family{"gpt2", "GPT2LMHeadModel", families::gpt2},
    Family{"phi", "PhiForCausalLM", families::phi},
    Family{"phi3", "Phi3ForCausalLM", families::phi3},
    Family{"exaone", "ExaoneForCausalLM", families::exaone},
    Family{"midm", "MidmLMHeadModel", families::midm},
    Family{"bloom", "BloomForCausalLM", families::bloom},
    Family{"t5", "T5ForConditionalGeneration", families::t5},
    Family{"bart", "BartForConditionalGeneration", families::bart},
};

constexpr std::array kFamilies = {
    Family{"ministral3", "Ministral3ForCausalLM", families::ministral3},
    Family{"granite", "GraniteForCausalLM", families::granite},
    Family{"smollm3", "SmolLM3ForCausalLM", families::smollm3},
    Family{"olmo3", "Olmo3ForCausalLM", families::olmo3},
    Family{"qwen3_vl_text", "Qwen3VLTextModel", families::qwen3_vl},
    Family{"gemma4_text", "Gemma4ForCausalLM", families::gemma4},
};

/// Multimodal models, each with the usual `model_type` of its `text_config`.
const std::map<std::string, std::string> kWrappers = {
    {"gemma3", "gemma3_text"},     {"gemma4", "gemma4_text"},
    {"kimi_k25", "kimi_k2"},       {"mistral3", "mistral"},
    {"qwen3_5", "qwen3_5_text"},   {"qwen3_5_moe", "qwen3_5_moe_text"},
    {"qwen3_vl", "qwen3_vl_text"}, {"qwen3_vl_moe", "qwen3_vl_moe_text"}};

Family find_family(const Config& config, const std::string& type) {
  std::vector<Family> all(kFirstFamilies.begin(), kFirstFamilies.end());
  all.insert(all.end(), kFamilies.begin(), kFamilies.end());
  for (const auto& more :
       {families::with_experts(), families::with_state(), families::with_latents()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  for (const Family& family : all) {
    if (family.model_type == type) return family;
  }
  const std::vector<std::string> architectures = config.texts("architectures");
  std::vector<std::string_view> known;
  for (const Family& family : all) {
    if (std::ranges::count(architectures, family.architecture) > 0) return family;
    known.push_back(family.model_type);
  }
  config.refuse("model_type",
                fmt::format("Lockstep does not know this architecture ({}), and runs only: {}",
                            config.show("architectures"), fmt::join(known, ", ")));
}

/// A checkpoint that only carries scales for an FP8 cache has a `quantization_config` too.
void refuse_quantised_weights(const Config& config) {
  const Config scheme = config.section("quantization_config");
  const bool only_cache = scheme.text("quant_method") == "compressed-tensors" &&
                          scheme.has("kv_cache_scheme") && scheme.section("config_groups").empty();
  if (scheme.empty() || only_cache) return;
  const std::string advice = "use the unquantised checkpoint, with --quantization int8 or int4";
  if (scheme.has("quant_method"))
    scheme.refuse("quant_method", "Lockstep cannot read it; " + advice);
  config.refuse("quantization_config", advice);
}

DType read_stored_type(const Config& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype"));
  if (name == "bfloat16") return DType::bfloat16;
  return name == "float16" ? DType::float16 : DType::float32;
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder, int max_model_len) {
  const Config whole(folder / "config.json");
  const auto wrapper = kWrappers.find(whole.text("model_type"));
  const bool wrapped = wrapper != kWrappers.end();
  const Config config = wrapped ? whole.required("text_config").as_object() : whole;
  const Family family =
      find_family(config, config.text("model_type", wrapped ? wrapper->second : ""));
  refuse_quantised_weights(whole);
  refuse_quantised_weights(config);
  ModelSpec spec = family.read({.config = config, .max_model_len = max_model_len});
  if (!spec.reads_per_layer_config && !config.section("per_layer_config").empty()) {
    config.refuse("per_layer_config",
                  "in this family, Lockstep implements only layers that are alike");
  }
  spec.family = family.model_type;
  spec.stored_type = read_stored_type(config.over(whole));
  spec.tied_embeddings = whole.flag("tie_word_embeddings", spec.tied_embeddings);
  if (wrapped || std::ranges::count(kFirstFamilies, family.read, &Family::read) == 0) {
    const std::string text = to_text(whole.json());
    spec.config_hash = XXH3_64bits(text.data(), text.size());
  }
  return spec;
}

}  // namespace lockstep
