#include "runtime/models/generation_config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "core/fields.h"
#include "core/logger.h"
#include "core/model_file.h"
#include "runtime/models/overrides.h"

namespace lockstep {
namespace {

/// The settings of `transformers` that choose a way of decoding that we lack, each with the value
/// that does not.
constexpr auto kUnappliedNumbers = std::to_array<std::pair<const char*, double>>({
    {"num_beams", 1},
    {"length_penalty", 1},
    {"encoder_repetition_penalty", 1},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
});
/// Those that have no such value.
constexpr std::array kUnappliedKeys = {"top_h", "force_words_ids",
                                       "exponential_decay_length_penalty", "dola_layers",
                                       "watermarking_config"};

/// The keys that give a request its defaults.
constexpr auto kDefaultKeys = std::to_array<std::string_view>(
    {"temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
     "frequency_penalty", "no_repeat_ngram_size", "stop_strings", "do_sample", "max_new_tokens",
     "min_new_tokens", "max_length", "min_length"});

/// What the flags put over the file. There, a null hides the file's value.
Config read_overrides(const EngineOptions& options, const Logger& log) {
  const std::string flag = "--override-generation-config";
  const Config given = parse_overrides(options.override_generation_config, flag);
  Json overrides = Json::object();
  if (options.generation_config == "vllm") {
    for (const std::string_view key : kDefaultKeys) overrides[std::string(key)] = nullptr;
  }
  if (given.has("temperature")) overrides["do_sample"] = true;
  for (const auto& [key, value] : given.json().items()) {
    if (std::ranges::count(kDefaultKeys, key) > 0) {
      overrides[key] = value;
    } else {
      log.warn("{} sets {:.80}, which is not applied; it takes {}", flag, key,
               fmt::join(kDefaultKeys, ", "));
    }
  }
  return Config::parse(to_text(overrides), flag);
}

bool names_folder(const EngineOptions& options) {
  const std::string& source = options.generation_config;
  return !source.empty() && source != "auto" && source != "vllm";
}

void warn_of_unapplied(const Config& config, const Logger& log) {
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
}

/// 0 if it is left out, or below that. Folders use vast numbers for no limit.
int read_count(const Config& config, const char* key) {
  return static_cast<int>(std::clamp(config.number(key, 0), 0.0, double{1 << 24}));
}

/// `bad_words_ids` lists runs of tokens, and `sequence_bias` pairs of a run and its bias.
void read_runs(const Config& config, const char* key, bool with_bias,
               std::vector<TokenRules::Bias>& biases) {
  if (!config.has(key)) return;
  const auto require = [&](bool holds) {
    if (holds) return;
    config.refuse(key, with_bias ? "it must list pairs of token ids and a bias, as [[[7, 8], -1.5]]"
                                 : "it must list lists of token ids, as [[7, 8]]");
  };
  const Json& entries = *config.find(key);
  require(entries.is_array());
  for (const Json& entry : entries) {
    require(!with_bias || (entry.is_array() && entry.size() == 2 && entry[1].is_number()));
    const Json& run = with_bias ? entry[0] : entry;
    require(run.is_array() && std::ranges::all_of(run, [](const Json& token) {
              return token.is_number_unsigned() && token <= std::numeric_limits<TokenId>::max();
            }));
    if (run.empty()) continue;
    const double bias = with_bias ? std::clamp(entry[1].get<double>(), -1e30, 1e30) : kForbidden;
    biases.push_back({run.get<std::vector<TokenId>>(), static_cast<float>(bias)});
  }
}

TokenRules read_rules(const Config& config, const std::vector<TokenId>& end_tokens) {
  TokenRules rules{
      .suppressed_first = config.integers("begin_suppress_tokens"),
      .no_repeat_ngram_size = read_count(config, "no_repeat_ngram_size"),
      .encoder_no_repeat_ngram_size = read_count(config, "encoder_no_repeat_ngram_size")};
  read_runs(config, "bad_words_ids", false, rules.biases);
  // As in `transformers`, an end token is no bad word.
  std::erase_if(rules.biases, [&](const TokenRules::Bias& word) {
    return word.tokens.size() == 1 && std::ranges::count(end_tokens, word.tokens.front()) > 0;
  });
  read_runs(config, "sequence_bias", true, rules.biases);
  for (const TokenId token : config.integers("suppress_tokens")) {
    rules.biases.push_back({{token}, kForbidden});
  }
  rules.reads_history =
      rules.encoder_no_repeat_ngram_size > 0 ||
      std::ranges::any_of(rules.biases, [](const auto& each) { return each.tokens.size() > 1; });
  return rules;
}

void read_lengths(const Config& config, GenerationConfig& result) {
  // What `transformers` used to write into every folder, whatever its maker wanted.
  constexpr int kUnchosenLength = 20;
  result.sampling.min_tokens = read_count(config, "min_new_tokens");
  if (!config.has("min_new_tokens")) result.min_length = read_count(config, "min_length");
  if (const int limit = read_count(config, "max_new_tokens")) {
    result.sampling.max_tokens = limit;
  } else if (const int length = read_count(config, "max_length"); length != kUnchosenLength) {
    result.max_length = length;
  }
}

}  // namespace

std::filesystem::path generation_file(const std::filesystem::path& folder,
                                      const EngineOptions& options) {
  constexpr const char* kName = "generation_config.json";
  if (!names_folder(options)) return folder / kName;
  std::filesystem::path file = std::filesystem::path(options.generation_config) / kName;
  if (!is_listed(file)) {
    reject("--generation-config is '{}'; use auto, vllm, or a folder that has a {}",
           options.generation_config, kName);
  }
  return file;
}

GenerationConfig read_generation_config(const std::filesystem::path& folder,
                                        const EngineOptions& options) {
  const Logger log(options.log);
  // Older folders keep these settings in the model's own config.
  const Config model = read_model_config(folder, options.hf_overrides);
  const std::filesystem::path file = generation_file(folder, options);
  const Config text_model = model["text_config"].is_object() ? model["text_config"] : Config();
  const Config overrides = read_overrides(options, log);
  const Config config = overrides.over(is_listed(file) ? Config(file) : model.over(text_model));
  const auto tokens = [&](const char* key) {
    return (config.has(key) ? config : model.has(key) ? model : text_model).integers(key);
  };
  const auto token = [&](const char* key) {
    return tokens(key).empty() ? std::nullopt : std::optional(tokens(key).front());
  };
  GenerationConfig result{.end_tokens = tokens("eos_token_id"),
                          .decoder_start = token("decoder_start_token_id"),
                          .forced_first = token("forced_bos_token_id")};
  SamplingParams& sampling = result.sampling;
  const auto read = [&](const char* key, float& value) {
    value = config.get<float>(key).value_or(value);
  };
  read("temperature", sampling.temperature);
  read("top_p", sampling.top_p);
  read("min_p", sampling.min_p);
  read("repetition_penalty", sampling.repetition_penalty);
  read("presence_penalty", sampling.presence_penalty);
  read("frequency_penalty", sampling.frequency_penalty);
  if (config.number("top_k", 0) > 0) sampling.top_k = config.size("top_k");
  if (!config.flag("do_sample", true)) sampling.temperature = 0;
  result.asks_to_sample = config.flag("do_sample", false);
  sampling.stop = config.texts("stop_strings");
  result.rules = read_rules(config, result.end_tokens);
  read_lengths(config, result);
  result.token_limit = read_count(names_folder(options) ? config : overrides, "max_new_tokens");
  warn_of_unapplied(config, log);
  return result;
}

void fit_to_model(GenerationConfig& generation, ModelInfo& model) {
  const auto unknown = [&](TokenId token) { return token < 0 || token >= model.vocab_size; };
  std::erase_if(generation.end_tokens, unknown);
  std::erase_if(generation.rules.suppressed_first, unknown);
  std::erase_if(generation.rules.biases,
                [&](const auto& each) { return std::ranges::any_of(each.tokens, unknown); });
  if (model.encoder_decoder) {
    // These translate and summarise, and at temperature 1 they write nonsense.
    if (!generation.asks_to_sample) generation.sampling.temperature = 0;
    if (generation.max_length > 1) generation.sampling.max_tokens = generation.max_length - 1;
    if (const int length = std::exchange(generation.min_length, 0))
      generation.sampling.min_tokens = length - 1;
  }
  model.default_sampling = generation.sampling;
  if (model.encoder_decoder && unknown(generation.decoder_start.value_or(-1))) {
    reject("the model has no decoder_start_token_id in its vocabulary; set one in config.json");
  }
  if (generation.forced_first && unknown(*generation.forced_first)) {
    reject("the model's forced_bos_token_id is {}, which is not in its vocabulary; correct it",
           *generation.forced_first);
  }
}

}  // namespace lockstep
