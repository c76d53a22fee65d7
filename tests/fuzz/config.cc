// Parts: config.json, then generation_config.json.

#include <algorithm>
#include <cmath>

#include "runtime/models/generation_config.h"
#include "runtime/models/model_spec.h"
#include "tests/fuzz/fuzz.h"

namespace lockstep::fuzz {
namespace {

void check(const ModelSpec& spec, const StackSpec& stack) {
  const ModelShape& shape = stack.shape;
  require(std::min({shape.query_heads, shape.kv_heads, shape.head_dim, shape.mlp_width,
                    shape.vocab_size, spec.hidden_size, spec.context}) > 0,
          "sizes are positive");
  require(shape.query_heads % shape.kv_heads == 0, "heads form whole groups");
  require(!stack.layers.empty(), "there is a layer");
  for (const LayerSpec& layer : stack.layers) {
    require(std::isfinite(layer.scale) && layer.window >= 0, "a layer's numbers can be used");
    require(layer.rotary == 0 || layer.rotary < std::ssize(spec.rotaries), "its RoPE exists");
  }
  for (const RotarySpec& rotary : spec.rotaries) {
    require(2 * std::ssize(rotary.frequencies) <= shape.head_dim, "RoPE fits the head");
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
    for (const float number : {spec.norm.epsilon, spec.attention_softcap, spec.head_softcap}) {
      require(std::isfinite(number), "the model's numbers are finite");
    }
    spec.fingerprint();
    spec.window();
    accepts([&] { spec.check_rank_count(3); });

    GenerationConfig generation = read_generation_config(folder.path(), Logger());
    ModelInfo model;
    model.vocab_size = spec.decoder.shape.vocab_size;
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
