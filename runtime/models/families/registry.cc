#include "runtime/models/families/registry.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <span>
#include <string_view>

#include "parallel/weights/codecs/schemes.h"
#include "runtime/models/draft_spec.h"
#include "runtime/models/families/families.h"
#include "runtime/models/overrides.h"

namespace lockstep {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ModelSpec (*read)(const FamilyInput&);
};

/// Stored batches know the first so many by their numbers, and the others by their configs.
constexpr size_t kKnownByNumbers = 15;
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

    Family{"ministral3", "Ministral3ForCausalLM", families::ministral3},
    Family{"granite", "GraniteForCausalLM", families::granite},
    Family{"smollm3", "SmolLM3ForCausalLM", families::smollm3},
    Family{"olmo3", "Olmo3ForCausalLM", families::olmo3},
    Family{"qwen3_vl_text", "Qwen3VLTextModel", families::qwen3_vl},
    Family{"gemma4_text", "Gemma4ForCausalLM", families::gemma4},
    Family{"mixtral", "MixtralForCausalLM", families::mixtral},
    Family{"qwen2_moe", "Qwen2MoeForCausalLM", families::qwen2_moe},
    Family{"qwen3_moe", "Qwen3MoeForCausalLM", families::qwen3_moe},
    Family{"qwen3_vl_moe_text", "Qwen3VLMoeTextModel", families::qwen3_vl_moe},
    Family{"granitemoe", "GraniteMoeForCausalLM", families::granite_moe},
    Family{"glm4_moe", "Glm4MoeForCausalLM", families::glm4_moe},
    Family{"minimax_m2", "MiniMaxM2ForCausalLM", families::minimax_m2},
    Family{"gpt_oss", "GptOssForCausalLM", families::gpt_oss},
    Family{"qwen3_next", "Qwen3NextForCausalLM", families::qwen3_next},
    Family{"qwen3_5_text", "Qwen3_5ForCausalLM", families::qwen3_5},
    Family{"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", families::qwen3_5_moe},
    Family{"nemotron_h", "NemotronHForCausalLM", families::nemotron_h},
    Family{"deepseek_v2", "DeepseekV2ForCausalLM", families::deepseek_v2},
    Family{"deepseek_v3", "DeepseekV3ForCausalLM", families::deepseek_v3},
    Family{"kimi_k2", "DeepseekV3ForCausalLM", families::deepseek_v3},
    Family{"deepseek_v32", "DeepseekV32ForCausalLM", families::deepseek_v32},
    Family{"glm4_moe_lite", "Glm4MoeLiteForCausalLM", families::glm4_moe_lite},
    Family{"glm_moe_dsa", "GlmMoeDsaForCausalLM", families::glm_moe_dsa},
};

/// A multimodal model, whose `text_config` we run.
struct Wrapper {
  std::string_view model_type;
  std::string_view architecture;
  std::string_view text_type;  ///< Unless the `text_config` names another.
};

constexpr std::array kWrappers = {
    Wrapper{"gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"},
    Wrapper{"gemma4", "Gemma4ForConditionalGeneration", "gemma4_text"},
    Wrapper{"kimi_k25", "KimiK25ForConditionalGeneration", "kimi_k2"},
    Wrapper{"mistral3", "Mistral3ForConditionalGeneration", "mistral"},
    Wrapper{"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"},
    Wrapper{"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"},
    Wrapper{"qwen3_vl", "Qwen3VLForConditionalGeneration", "qwen3_vl_text"},
    Wrapper{"qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"},
};

/// The parts of a checkpoint beside its text model. They may follow `model.` or `language_model.`.
constexpr auto kOtherParts =
    std::to_array<std::string_view>({"audio_tower", "embed_audio", "embed_vision", "mm_projector",
                                     "mtp", "multi_modal_projector", "vision_tower", "visual"});

/// The row for a `model_type`, or else for one of the config's `architectures`.
template <typename Rows>
std::optional<typename Rows::value_type> find_row(const Rows& rows, const Config& config,
                                                  std::string_view type) {
  for (const auto& row : rows) {
    if (row.model_type == type) return row;
  }
  const std::vector<std::string> architectures = config.texts("architectures");
  for (const auto& row : rows) {
    if (std::ranges::count(architectures, row.architecture) > 0) return row;
  }
  return std::nullopt;
}

/// A text model that was taken out of a wrapper may have kept one of the wrapper's two names.
std::optional<Wrapper> find_wrapper(const Config& config) {
  const std::string type = config.text("model_type");
  if (!config.has("text_config") && find_row(kFamilies, config, type)) return std::nullopt;
  return find_row(kWrappers, config, type);
}

Family find_family(const Config& config, const std::optional<Wrapper>& wrapper) {
  std::string type = config.text("model_type");
  if (wrapper && (type.empty() || type == wrapper->model_type)) type = wrapper->text_type;
  if (const auto family = find_row(kFamilies, config, type)) return *family;
  std::set<std::string_view> known;
  for (const Family& family : kFamilies) known.insert(family.model_type);
  for (const Wrapper& each : kWrappers) known.insert(each.model_type);
  config.refuse("model_type",
                fmt::format("Lockstep does not know this architecture ({}), and runs only: {}",
                            config.show("architectures"), fmt::join(known, ", ")));
}

std::optional<DType> read_stored_type(const Config& whole, const Config& text) {
  std::string name = whole.text("dtype", whole.text("torch_dtype"));
  if (name.empty()) name = text.text("dtype", text.text("torch_dtype"));
  if (name.empty()) return std::nullopt;
  if (name == "bfloat16") return DType::bfloat16;
  return name == "float16" ? DType::float16 : DType::float32;
}

/// Removes a name's first part, and returns it.
std::string_view take_part(std::string_view& name) {
  const std::string_view part = name.substr(0, name.find('.'));
  name.remove_prefix(std::min(part.size() + 1, name.size()));
  return part;
}

/// The first that is not a wrapper's.
std::string_view take_first_own_part(std::string_view& name) {
  std::string_view part = take_part(name);
  while (part == "model" || part == "language_model" || part == "backbone") part = take_part(name);
  return part;
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder, int max_model_len,
                          std::string_view hf_overrides) {
  const Config whole = read_model_config(folder, hf_overrides);
  const std::optional<Wrapper> wrapper = find_wrapper(whole);
  const Config config = wrapper ? whole.required("text_config").as_object() : whole;
  const Family family = find_family(config, wrapper);
  ModelSpec spec = family.read({.config = config, .max_model_len = max_model_len});
  if (!spec.reads_per_layer_config && !config.section("per_layer_config").empty()) {
    config.refuse("per_layer_config",
                  "in this family, Lockstep implements only layers that are alike");
  }
  spec.family = family.model_type;
  // gpt-oss and MiniMax M2 name no type. What a quantised model leaves float has 16 bits.
  const std::optional<DType> type = read_stored_type(whole, config);
  spec.scheme = read_weight_scheme(folder, whole, config, type.value_or(DType::bfloat16));
  spec.stored_type = type.value_or(spec.is_quantized() ? DType::bfloat16 : DType::float32);
  spec.tied_embeddings = whole.flag("tie_word_embeddings", spec.tied_embeddings);
  const auto by_numbers = std::span(kFamilies).first(kKnownByNumbers);
  if (wrapper || std::ranges::count(by_numbers, family.read, &Family::read) == 0) {
    const std::string text = to_text(whole.json());
    spec.config_hash = XXH3_64bits(text.data(), text.size());
  }
  return spec;
}

bool is_outside_text_model(std::string_view tensor) {
  return std::ranges::count(kOtherParts, take_first_own_part(tensor)) > 0;
}

TensorFilter unread_tensors(const ModelSpec& spec) {
  return unread_tensors(spec, feeds_mtp_head(spec));
}

TensorFilter unread_tensors(const ModelSpec& spec, bool reads_head) {
  if (spec.config_hash == 0) return nullptr;  // Stored batches know these by all their tensors.
  std::vector<std::vector<std::string>> unread_by_layer;
  for (const LayerSpec& layer : spec.decoder.layers) {
    std::vector<std::string>& unread = unread_by_layer.emplace_back();
    for (const BlockSpec& block : layer.blocks) {
      const auto* attention = std::get_if<AttentionSpec>(&block);
      if (!attention || !attention->reads_layer) continue;
      unread = {attention->key + ".", attention->value + ".", attention->key_norm + "."};
    }
  }
  if (reads_head) unread_by_layer.emplace_back();
  return [unread_by_layer = std::move(unread_by_layer), reads_head](std::string_view name) {
    const std::string_view part = take_first_own_part(name);
    if (part == "mtp" && reads_head) return false;
    if (part != "layers") return std::ranges::count(kOtherParts, part) > 0;
    const std::string_view number = take_part(name);
    size_t layer = 0;
    std::from_chars(number.data(), number.data() + number.size(), layer);
    return layer >= unread_by_layer.size() ||
           std::ranges::any_of(unread_by_layer[layer],
                               [&](const std::string& start) { return name.starts_with(start); });
  };
}

TensorFilter unread_tensors_in(const std::filesystem::path& folder, bool reads_head) {
  try {
    return unread_tensors(read_model_spec(folder, 0), reads_head);
  } catch (const Error&) {
    return nullptr;  // Loading says why, unless a newer commit has mended it.
  }
}

}  // namespace lockstep
