#include "runtime/models/families/deepseek.h"

#include <cmath>

#include "kernels/latent_kernels.h"

namespace lockstep::families {
namespace {

constexpr int kLargestPart = 576;
constexpr int kLargestRank = 1 << 16;

constexpr LatentDefaults kV3{.sizes = {.vocab_size = 129280,
                                       .hidden_size = 7168,
                                       .mlp_width = 18432,
                                       .layers = 61,
                                       .heads = 128,
                                       .positions = 4096},
                             .experts = {.experts = {.count = 256, .active = 8, .width = 2048},
                                         .groups = 8,
                                         .kept_groups = 4,
                                         .scale = 2.5,
                                         .dense_layers = 3}};

int size_up_to(const Config& config, const char* key, int fallback, int largest) {
  const int size = config.size(key, fallback);
  if (size > largest) config.refuse(key, fmt::format("Lockstep takes up to {}", largest));
  return size;
}

/// With scaled RoPE, `mscale_all_dim` sharpens the whole score, and not only the part that turns.
double score_gain(const Config& config) {
  const Config scaling = scaling_section(config);
  const double slope = scaling.get<double>("mscale_all_dim").value_or(0);
  if (slope == 0 || scaling.text("rope_type", scaling.text("type", "default")) == "default")
    return 1;
  return std::pow(0.1 * slope * std::log(std::max(scaling.positive("factor"), 1.0)) + 1, 2);
}

LatentAttentionSpec read_attention(const Config& config, const LatentDefaults& defaults) {
  LatentAttentionSpec spec;
  spec.norm = "input_layernorm";
  spec.heads = config.size("num_attention_heads", defaults.sizes.heads);
  if (!config.is_null("q_lora_rank"))
    spec.query_rank = size_up_to(config, "q_lora_rank", defaults.query_rank, kLargestRank);
  spec.plain_dim = size_up_to(config, "qk_nope_head_dim", defaults.plain_dim, kLargestPart);
  spec.rotary_dim = size_up_to(config, "qk_rope_head_dim", 64, kLargestPart);
  spec.value_dim = size_up_to(config, "v_head_dim", defaults.value_dim, kLargestPart);
  spec.latent_rank = config.size("kv_lora_rank", 512);
  if (spec.rotary_dim % 2 != 0) config.refuse("qk_rope_head_dim", "it must be even");
  if (spec.key_dim() > kLargestPart) {
    config.refuse("kv_lora_rank",
                  fmt::format("with qk_rope_head_dim, Lockstep takes up to {}", kLargestPart));
  }
  spec.adjacent_pairs = config.flag("rope_interleave", true);
  spec.scale = static_cast<float>(score_gain(config) / std::sqrt(spec.plain_dim + spec.rotary_dim));
  spec.bias = config.flag("attention_bias", false);
  return spec;
}

/// For each layer, F if it has an indexer of its own, or S if it shares the last one's choice.
std::string read_sharing(const Config& config, int layers) {
  const char* key = config.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  std::string pattern;
  if (config[key].is_text()) {
    pattern = config.text(key);
  } else if (config.has(key)) {
    for (const std::string& type : config.texts(key))
      pattern += type == "full" ? 'F' : type == "shared" ? 'S' : '?';
  } else {
    key = "index_skip_topk_offset";
    const int period = std::max(config.get<int>("index_topk_freq").value_or(1), 1);
    const int offset = config.has(key) ? config[key].as_count() : 2;
    for (int layer = 0; layer < layers; ++layer)
      pattern += std::max(layer + 1 - offset, 0) % period == 0 ? 'F' : 'S';
  }
  if (std::ssize(pattern) < layers || pattern.find_first_not_of("FS") != std::string::npos ||
      pattern.front() != 'F') {
    config.refuse(key, fmt::format("each of {} layers must be full (F) or shared (S), and the "
                                   "first must be full",
                                   layers));
  }
  return pattern;
}

}  // namespace

ModelSpec like_deepseek(const FamilyInput& input, const LatentDefaults& defaults) {
  const LatentAttentionSpec attention = read_attention(input.config, defaults);
  require_off(input.config, "mlp_bias");
  if (input.config.has("index_topk") && !defaults.indexed) {
    input.config.refuse("index_topk", "this family has no indexer; set model_type to deepseek_v32");
  }
  // As far as RoPE can tell, there is one key, and all of it turns.
  const std::string turning =
      fmt::format(R"({{"head_dim": {}, "num_key_value_heads": 1}})", attention.rotary_dim);
  const Config config = Config::parse(turning, "config.json").over(input.config);
  ModelSpec spec = like_llama({config, input.max_model_len}, defaults.sizes);
  spec.reads_per_layer_config = false;
  for (LayerSpec& layer : spec.decoder.layers) layer.blocks.front() = attention;
  add_deepseek_experts(input.config, defaults.experts, spec);
  return spec;
}

void add_indexers(const Config& config, int heads, bool adjacent_pairs, ModelSpec& spec) {
  const auto attentions = each<LatentAttentionSpec>(spec.decoder);
  const LatentAttentionSpec& first = attentions.front();
  const IndexerSpec indexer{
      .limit = config.size("index_topk", 2048),
      .heads = size_up_to(config, "index_n_heads", heads, kMostIndexHeads),
      .head_dim =
          size_up_to(config, "index_head_dim", 128, std::min(kLargestIndexHead, first.key_dim())),
      .adjacent_pairs = config.flag("indexer_rope_interleave", adjacent_pairs),
      .context = spec.context};
  if (indexer.head_dim < first.rotary_dim)
    config.refuse("index_head_dim", "it must be at least qk_rope_head_dim");
  if (first.query_rank == 0) config.refuse("q_lora_rank", "the indexer needs one");
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "indexed_attention" && type != "deepseek_sparse_attention")
      config.refuse("layer_types", "in this family, Lockstep implements only indexed_attention");
  }
  const std::string sharing = read_sharing(config, static_cast<int>(attentions.size()));
  for (size_t layer = 0; layer < attentions.size(); ++layer) {
    attentions[layer].get().indexer = indexer;
    attentions[layer].get().indexer.shared = sharing[layer] == 'S';
  }
}

ModelSpec deepseek_v2(const FamilyInput& input) {
  constexpr LatentDefaults kV2{.sizes = {.vocab_size = 102400},
                               .experts = {.experts = {.count = 64, .active = 6, .width = 1407},
                                           .renormalise = false,
                                           .shared = 2,
                                           .dense_layers = 0,
                                           .softmax = true}};
  return like_deepseek(input, kV2);
}

ModelSpec deepseek_v3(const FamilyInput& input) { return like_deepseek(input, kV3); }

ModelSpec deepseek_v32(const FamilyInput& input) {
  LatentDefaults defaults = kV3;
  defaults.sizes.positions = 163840;
  defaults.indexed = true;
  ModelSpec spec = like_deepseek(input, defaults);
  add_indexers(input.config, 64, false, spec);
  return spec;
}

}  // namespace lockstep::families
