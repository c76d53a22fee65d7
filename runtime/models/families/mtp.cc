#include "runtime/models/families/mtp.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "core/fail.h"

namespace lockstep {
namespace {

/// These store the head as one more layer.
constexpr auto kLikeDeepSeek = std::to_array<std::string_view>(
    {"deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa"});
/// These store it under `mtp`.
constexpr auto kLikeQwen =
    std::to_array<std::string_view>({"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"});

/// A head's layer is like the last one that has attention, and chooses its own keys.
LayerSpec layer_of_head(const StackSpec& stack) {
  LayerSpec layer = *std::find_if(stack.layers.rbegin(), stack.layers.rend(), [](const auto& one) {
    return !std::holds_alternative<DeltaNetSpec>(one.blocks.front());
  });
  if (auto* latent = std::get_if<LatentAttentionSpec>(&layer.blocks.front()))
    latent->indexer.shared = false;
  return layer;
}

}  // namespace

ModelSpec mtp_head_of(const ModelSpec& target) {
  const bool like_qwen = std::ranges::count(kLikeQwen, target.family) > 0;
  if (!like_qwen && std::ranges::count(kLikeDeepSeek, target.family) == 0) {
    reject(
        "--speculative-config asks for mtp, but Lockstep runs the draft heads only of {}, {}, and "
        "this model is {}; name a draft \"model\", or use the method ngram",
        fmt::join(kLikeDeepSeek, ", "), fmt::join(kLikeQwen, ", "), target.family);
  }
  ModelSpec head = target;
  StackSpec& stack = head.decoder;
  stack.layers = {layer_of_head(target.decoder)};
  if (like_qwen) {
    stack.prefix = "mtp.layers";
    stack.final_norm = "mtp.norm";
    head.mtp = {"mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"};
    return head;
  }
  stack.first_number = static_cast<int>(target.decoder.layers.size());
  const std::string layer = fmt::format("{}.{}.", stack.prefix, stack.first_number);
  stack.final_norm = layer + "shared_head.norm";
  head.mtp = {layer + "enorm", layer + "hnorm", layer + "eh_proj"};
  return head;
}

void require_mtp_head(const ModelSpec& head, const WeightSource& weights) {
  if (weights.has_module(head.mtp->projection)) return;
  reject(
      "--speculative-config asks for mtp, but the checkpoint was saved without its draft head (it "
      "lacks {}); use one that has it, or the method ngram",
      head.mtp->projection);
}

}  // namespace lockstep
