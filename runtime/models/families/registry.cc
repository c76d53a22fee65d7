#include "runtime/models/families/registry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/models/families/families.h"

namespace lockstep {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ModelSpec (*read)(const FamilyInput&);
};

constexpr std::array kFamilies = {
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

const Family& find_family(const Config& config) {
  const std::string type = config.text("model_type");
  for (const Family& family : kFamilies) {
    if (family.model_type == type) return family;
  }
  const std::vector<std::string> architectures = config.texts("architectures");
  std::vector<std::string_view> known;
  for (const Family& family : kFamilies) {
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
  const Config config(folder / "config.json");
  const Family& family = find_family(config);
  refuse_quantised_weights(config);
  ModelSpec spec = family.read({.config = config, .max_model_len = max_model_len});
  if (!spec.reads_per_layer_config && !config.section("per_layer_config").empty()) {
    config.refuse("per_layer_config",
                  "in this family, Lockstep implements only layers that are alike");
  }
  spec.family = family.model_type;
  spec.stored_type = read_stored_type(config);
  return spec;
}

}  // namespace lockstep
