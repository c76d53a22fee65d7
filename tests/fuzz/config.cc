// Parts: config.json, then generation_config.json.

#include <algorithm>
#include <cmath>

#include "runtime/models/families/registry.h"
#include "runtime/models/generation_config.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

void check(const ModelSpec& spec, const StackSpec& stack) {
  require(std::min({spec.vocab_size, spec.hidden_size, spec.context}) > 0, "sizes are positive");
  require(!stack.layers.empty(), "there is a layer");
  for (const MlpSpec& mlp : each<MlpSpec>(stack)) require(mlp.width > 0, "an MLP has columns");
  for (const AttentionSpec& attention : each<AttentionSpec>(stack)) {
    const AttentionShape& shape = attention.shape;
    require(std::min({shape.query_heads, shape.kv_heads, shape.head_dim}) > 0, "there are heads");
    require(shape.query_heads % shape.kv_heads == 0, "heads form whole groups");
    require(
        std::isfinite(attention.scale) && std::isfinite(attention.softcap) && attention.window >= 0,
        "a layer's numbers can be used");
    accepts([&] { shard_heads(shape, 0, 3); });
    if (!attention.rotary) continue;
    require(*attention.rotary < std::ssize(spec.rotaries), "its RoPE exists");
    require(2 * std::ssize(spec.rotaries[*attention.rotary].frequencies) <= shape.head_dim,
            "RoPE fits the head");
  }
  for (const RotarySpec& rotary : spec.rotaries) {
    require(std::isfinite(rotary.scale), "RoPE's scale is finite");
    for (const float frequency : rotary.frequencies) {
      require(std::isfinite(frequency), "RoPE's frequencies are finite");
    }
  }
}

void run(Parts parts) {
  static const Folder folder;
  folder.put("config.json", parts.next());
  folder.put("generation_config.json", parts.next());
  accepts([&] {
    const ModelSpec spec = read_model_spec(folder.path(), 0);
    check(spec, spec.decoder);
    if (spec.encoder) check(spec, *spec.encoder);
    for (const float number : {spec.norm.epsilon, spec.head_softcap}) {
      require(std::isfinite(number), "the model's numbers are finite");
    }
    spec.fingerprint();

    GenerationConfig generation = read_generation_config(folder.path(), {});
    ModelInfo model;
    model.vocab_size = spec.vocab_size;
    model.encoder_decoder = spec.encoder.has_value();
    fit_to_model(generation, model);
  });
}

}  // namespace
}  // namespace lockstep::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::run({data, size});
  return 0;
}
