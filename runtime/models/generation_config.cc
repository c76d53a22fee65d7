#include "runtime/models/generation_config.h"

#include <array>
#include <cmath>

#include "core/model_file.h"
#include "runtime/models/config.h"

namespace lockstep {
namespace {

/// The settings of `transformers` that change an answer, each with the value that does not.
constexpr auto kUnappliedNumbers = std::to_array<std::pair<const char*, double>>({
    {"num_beams", 1},
    {"length_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
    {"min_length", 0},
    {"min_new_tokens", 0},
});
/// Those that have no such value.
constexpr std::array kUnappliedKeys = {"max_new_tokens",
                                       "stop_strings",
                                       "top_h",
                                       "bad_words_ids",
                                       "force_words_ids",
                                       "suppress_tokens",
                                       "begin_suppress_tokens",
                                       "forced_eos_token_id",
                                       "sequence_bias",
                                       "exponential_decay_length_penalty",
                                       "dola_layers",
                                       "watermarking_config"};

void warn_of_unapplied(const Config& config, const Config& model, const Logger& log) {
  const auto warn = [&](const char* key) {
    log.warn("the model's generation settings set {} to {:.80}, which Lockstep does not apply", key,
             config.show(key));
  };
  for (const auto& [key, neutral] : kUnappliedNumbers) {
    if (config.number(key, neutral) != neutral) warn(key);
  }
  for (const char* key : kUnappliedKeys) {
    if (config.has(key)) warn(key);
  }
  // Many folders only repeat the context here.
  const double context = model.number("max_position_embeddings", HUGE_VAL);
  if (config.number("max_length", context) < context) warn("max_length");
}

}  // namespace

GenerationConfig read_generation_config(const std::filesystem::path& folder, const Logger& log) {
  // Older folders keep these settings in the model's own config.
  const Config model(folder / "config.json");
  const std::filesystem::path file = folder / "generation_config.json";
  const Config config = is_listed(file) ? Config(file) : model;
  const auto tokens = [&](const char* key) {
    return (config.has(key) ? config : model).integers(key);
  };
  const auto token = [&](const char* key) {
    return tokens(key).empty() ? std::nullopt : std::optional(tokens(key).front());
  };
  GenerationConfig result{.end_tokens = tokens("eos_token_id"),
                          .decoder_start = token("decoder_start_token_id"),
                          .forced_first = token("forced_bos_token_id")};
  SamplingParams& sampling = result.sampling;
  const auto read = [&](const char* key, float& value) {
    value = static_cast<float>(config.number(key, value));
  };
  read("temperature", sampling.temperature);
  read("top_p", sampling.top_p);
  read("min_p", sampling.min_p);
  read("repetition_penalty", sampling.repetition_penalty);
  if (config.number("top_k", 0) > 0) sampling.top_k = config.size("top_k");
  if (!config.flag("do_sample", true)) sampling.temperature = 0;
  warn_of_unapplied(config, model, log);
  return result;
}

void fit_to_model(GenerationConfig& generation, const ModelInfo& model) {
  const auto unknown = [&](TokenId token) { return token < 0 || token >= model.vocab_size; };
  std::erase_if(generation.end_tokens, unknown);
  if (model.encoder_decoder && unknown(generation.decoder_start.value_or(-1))) {
    reject("the model has no decoder_start_token_id in its vocabulary; set one in config.json");
  }
  if (generation.forced_first && unknown(*generation.forced_first)) {
    reject("the model's forced_bos_token_id is {}, which is not in its vocabulary; correct it",
           *generation.forced_first);
  }
}

}  // namespace lockstep
