#include "runtime/executor/identity.h"

#include <fmt/ranges.h>
#include <xxhash.h>

#include <array>
#include <fstream>

#include "core/dtype.h"
#include "core/fields.h"
#include "core/model_file.h"
#include "kernels/sample_rules.h"
#include "runtime/models/generation_config.h"
#include "runtime/models/overrides.h"
#include "runtime/scheduling/sampler_state.h"

namespace lockstep {
namespace {

constexpr const char* kDeterministic = "-deterministic";

uint64_t hash_file(const std::filesystem::path& path, uint64_t hash) {
  std::ifstream file(path, std::ios::binary);
  std::string piece(size_t{1} << 16, '\0');
  while (file.read(piece.data(), std::ssize(piece)).gcount() > 0) {
    hash = XXH3_64bits_withSeed(piece.data(), file.gcount(), hash);
  }
  return hash;
}

/// As the folder lists them, whichever the engine goes on to use.
std::vector<int> listed_end_tokens(const std::filesystem::path& folder) {
  constexpr const char* kKey = "eos_token_id";
  if (const auto file = folder / "generation_config.json"; is_listed(file)) {
    if (const Config generation(file); generation.has(kKey)) return generation.integers(kKey);
  }
  return Config(folder / "config.json").integers(kKey);
}

/// A stack in a stamp. Layers' shapes may differ, but the weights' hash covers those.
std::string spell_stack(const ModelSpec& spec, const StackSpec& stack) {
  const auto attentions = each<AttentionSpec>(stack);
  const AttentionSpec& first = attentions.front();
  const MlpSpec& mlp = each<MlpSpec>(stack).front();
  std::string text = fmt::format(
      "{} {} {} {} {} {} {} {} {} {} {}", first.shape.query_heads, first.shape.kv_heads,
      first.shape.head_dim, mlp.width, spec.vocab_size, static_cast<int>(mlp.activation), mlp.bias,
      first.in_bias, first.out_bias, first.relative_bias.max_distance, stack.positions);
  for (const AttentionSpec& attention : attentions) {
    text +=
        fmt::format(" {} {} {}", attention.scale, attention.window, attention.rotary.value_or(0));
  }
  return text;
}

uint64_t hash_config(const ModelSpec& spec) {
  if (spec.config_hash != 0) return spec.config_hash;
  std::string text =
      fmt::format("{} {} {} {} {} {} {} {} {} {} {}", spec.family, spec.hidden_size,
                  spec.norm.epsilon, spec.norm.plus_one, static_cast<int>(spec.residual),
                  each<AttentionSpec>(spec.decoder).front().get().softcap, spec.embedding_scale,
                  spec.head_scale, spec.head_softcap, spell_stack(spec, spec.decoder),
                  spec.encoder ? spell_stack(spec, *spec.encoder) : "");
  for (const RotarySpec& rotary : spec.rotaries) {
    text += fmt::format(" {} {}", rotary.scale, fmt::join(rotary.frequencies, " "));
  }
  return XXH3_64bits(text.data(), text.size());
}

std::string spell(const Worker& worker, DType weights, DType cache, uint64_t language) {
  const WeightFormat& format = worker.settings().weights;
  const ModelSpec& spec = worker.weights().spec();
  return fmt::format("{:016x}-{}-{}{}-{:016x}",
                     hash_config(spec) ^ spec.scheme_hash() ^ worker.weights().hash(),
                     name_of(weights), name_of(cache),
                     format.scheme                               ? format.scheme->methods.front()
                     : format.quantization != Quantization::none ? format.name()
                                                                 : "",
                     language);
}

std::string spell_as_loaded(const Worker& worker, uint64_t language) {
  return spell(worker, worker.settings().weights.type, worker.settings().cache_type, language);
}

}  // namespace

uint64_t hash_language(const EngineOptions& options, const std::filesystem::path& folder,
                       const std::filesystem::path& tokenizer_folder,
                       const LoadedTokenizer& loaded) {
  uint64_t hash = hash_file(generation_file(folder, options), 0);
  if (options.generation_config == "vllm") hash = XXH3_64bits_withSeed("vllm", 4, hash);
  if (const std::string& mode = options.logprobs_mode; mode != "raw_logprobs") {
    hash = XXH3_64bits_withSeed(mode.data(), mode.size(), hash);
  }
  for (const std::string* given : {&options.hf_overrides, &options.override_generation_config}) {
    const std::string text = to_text(parse_overrides(*given, "an override").json());
    if (text != "{}") hash = XXH3_64bits_withSeed(text.data(), text.size(), hash);
  }
  if (loaded.tokenizer) {
    const std::string info = loaded.tokenizer->info_json();
    hash = XXH3_64bits_withSeed(info.data(), info.size(),
                                hash_file(find_vocabulary(tokenizer_folder), hash));
  }
  std::vector<int> end_tokens = listed_end_tokens(folder);
  if (loaded.end_token) end_tokens.push_back(*loaded.end_token);
  return XXH3_64bits_withSeed(end_tokens.data(), end_tokens.size() * sizeof(int), hash);
}

std::vector<std::string> stamps_of(const EngineOptions& options, const Worker& worker,
                                   uint64_t language) {
  // A format that the flags leave open has a fixed spelling, whatever is chosen and on any device.
  const Settings& settings = worker.settings();
  const bool has_dtype = options.dtype != "auto";
  const DType weights = has_dtype ? settings.weights.type : worker.weights().spec().stored_type;
  const DType open_cache = has_dtype && weights == DType::float32 ? DType::float32 : DType::float16;
  const DType cache = options.kv_cache_dtype != "auto" ? settings.cache_type : open_cache;
  const std::array plain{spell(worker, weights, cache, language),
                         spell_as_loaded(worker, language)};
  // Any run keeps a GPU's deterministic answers, and only the option undoes the others. The
  // variable does not, since it was once ignored.
  std::vector<std::string> stamps{plain[0] + kDeterministic, plain[1] + kDeterministic};
  if (!settings.deterministic || !options.deterministic) {
    stamps.insert(settings.deterministic ? stamps.end() : stamps.begin(), plain.begin(),
                  plain.end());
  }
  return stamps;
}

std::string fingerprint_of(const Worker& worker, uint64_t language) {
  const std::string& instruction_set = worker.backend().traits().instruction_set;
  // One draw stands for them all.
  const uint64_t noise = draw_noise(1, 2, 3);
  const uint64_t rest = split_mix(noise, NoiseGroup(noise, 4).leader()) ^
                        worker.weights().spec().fingerprint() ^ worker.weights().revision();
  return fmt::format("{}-{}{}-{:016x}", spell_as_loaded(worker, language),
                     instruction_set.empty() ? "cuda" : instruction_set,
                     worker.settings().deterministic ? kDeterministic : "", rest);
}

}  // namespace lockstep
