#include "runtime/models/model_spec.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include "runtime/models/draft_spec.h"

namespace lockstep {

uint64_t ModelSpec::fingerprint() const {
  std::string text =
      fmt::format("{} {} {} {} {} {} {} {} {} {} {}", family, hidden_size, vocab_size, norm.epsilon,
                  norm.plus_one, static_cast<int>(residual), embedding_scale, head_scale,
                  head_softcap, input_scale, update_scale);
  const auto add = [&](const StackSpec& stack) {
    text += "\n" + stack.positions;
    for (const LayerSpec& layer : stack.layers) {
      for (const BlockSpec& block : layer.blocks) {
        text += ", " + std::visit([](const auto& spec) { return spec.numbers(); }, block);
      }
    }
  };
  add(decoder);
  if (encoder) add(*encoder);
  for (const RotarySpec& rotary : rotaries) {
    text += fmt::format("\n{} {} {} {}", rotary.scale, fmt::join(rotary.frequencies, " "),
                        rotary.short_context, fmt::join(rotary.short_frequencies, " "));
  }
  return XXH3_64bits(text.data(), text.size()) ^ scheme_hash();
}

void ModelSpec::reconcile(const WeightSource& weights) {
  const auto first_layers = [&](const std::string& name) {
    return weights.find(decoder.prefix + ".0." + name);
  };
  const auto* first = std::get_if<AttentionSpec>(&decoder.layers.front().blocks.front());
  const StoredTensor* typical = first && !is_quantized()
                                    ? first_layers(first->query + ".weight")
                                    : weights.find(embedding.front() + ".weight");
  if (typical && holds_floats(*typical)) stored_type = *typical->dtype;
  if (optional_head_bias && !weights.find(head_bias)) head_bias.clear();
  if (optional_block_biases) {
    for (AttentionSpec& attention : each<AttentionSpec>(decoder)) {
      attention.in_bias = first_layers(attention.query + ".bias") != nullptr;
      attention.out_bias = first_layers(attention.out + ".bias") != nullptr;
    }
    for (MlpSpec& mlp : each<MlpSpec>(decoder))
      mlp.bias = first_layers(mlp.gate + ".bias") != nullptr;
  }

  // Saving keeps any one of several tied tensors, or all if they were untied in training.
  const auto stored = [&](const std::string& name) { return weights.has_module(name); };
  if (tied_embeddings) embedding.push_back(head);
  const auto found = std::ranges::find_if(embedding, stored);
  if (found != embedding.end()) std::swap(embedding.front(), *found);
  if (stored(head) && embedding.front() != head) tied_embeddings = false;
  if (!feeds_mtp_head(*this)) return;
  const auto reconciled = std::make_shared<DraftSpec>(*draft);
  reconciled->share_vocabulary(*this);
  draft = reconciled;
}

}  // namespace lockstep
