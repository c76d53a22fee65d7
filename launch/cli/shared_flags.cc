#include "launch/cli/shared_flags.h"

#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <sstream>
#include <tuple>
#include <vector>

#include "core/fail.h"
#include "core/fields.h"
#include "core/json.h"

namespace lockstep::cli {
namespace {

void add_model_flags(CLI::App& command, EngineOptions& engine) {
  command.add_option("MODEL,--model", engine.model, "A Hugging Face folder or hub name")
      ->type_name("")
      ->group("Model");
  const Flags flags(command, "Model");
  flags.value("--revision NAME", engine.revision, "A branch, tag or commit on the hub [main]");
  flags.value("--dtype TYPE", engine.dtype, "Weights: bfloat16, float16 or float32 [auto]");
  flags.value("--load-format FORMAT", engine.load_format, "dummy makes up random weights [auto]");
  flags.toggle("--skip-tokenizer-init", engine.skip_tokenizer_init, "Token ids in and out");
  flags.value("--chat-template FILE", engine.chat_template, "Replaces the model's own template");
  flags.value("--tokenizer NAME", engine.tokenizer, "A folder or hub name [MODEL]");
  flags.value("--tokenizer-revision NAME", engine.tokenizer_revision, "Its revision on the hub");
  flags.value("--download-dir FOLDER", engine.download_dir, "In place of the hub's cache");
  flags.value("--hf-overrides JSON", engine.hf_overrides, "Changes to its config.json");
  flags.value("--generation-config SOURCE", engine.generation_config,
              "Sampling defaults: vllm for none, or a folder's [auto]");
  flags.value("--override-generation-config JSON", engine.override_generation_config,
              "Changes to those defaults");
  flags.value("--logprobs-mode MODE", engine.logprobs_mode,
              "processed_logprobs are after temperature and top-p [raw_logprobs]");
  const auto set_names = [&engine](const std::vector<std::string>& names) {
    engine.served_model_name = names.at(0);
    engine.model_aliases.assign(names.begin() + 1, names.end());
  };
  flags
      .call<std::vector<std::string>>("--served-model-name NAME...", set_names,
                                      "Its names in requests [MODEL]")
      ->take_all();
  flags.value("--metrics-prefix TEXT", engine.metrics_prefix, "vllm: gives vLLM's [lockstep_]");
}

void add_cache_flags(CLI::App& command, EngineOptions& engine) {
  const Flags flags(command, "Cache and scheduling");
  const auto set_length = [&engine](const std::string& given) {
    const bool fits = given == "auto" || given == "-1";
    engine.max_model_len =
        fits ? -1 : static_cast<int>(parse_quantity("--max-model-len", given, INT_MAX));
  };
  flags.call<std::string>("--max-model-len N", set_length,
                          "Tokens in prompt and answer; auto is what the cache holds");
  flags.count("--max-num-seqs N", engine.max_num_seqs, "Sequences that run at once");
  flags.count("--max-num-batched-tokens N", engine.max_num_batched_tokens, "Tokens in one step");
  flags.count("--max-queued-requests N", engine.max_queued_requests,
              "Past this, serve answers 429 [4096]");
  flags.value("--kv-events-config JSON", engine.kv_events_config,
              "Publishes cache events over ZeroMQ");
  flags.value("--scheduling-policy POLICY", engine.scheduling_policy,
              "With priority, a lower one displaces running work [fcfs]");
  flags.value("--speculative-config JSON", engine.speculative_config,
              "Drafts: ngram, mtp, none or a model [ngram if no bit changes; bench: none]");
  // `Arguments` has put these into that object by the time that it is parsed.
  const auto unreached = [](const std::string& /*value*/) {};
  flags.call<std::string>("--spec-method NAME", unreached, "Its method");
  flags.call<std::string>("--spec-model MODEL", unreached, "Its model");
  flags.call<std::string>("--spec-tokens N", unreached, "Its num_speculative_tokens");
  flags.value("--quantization TYPE", engine.quantization,
              "int8, int4 or fp8 while loading, or the checkpoint's own");
  flags.value("--kv-cache-dtype TYPE", engine.kv_cache_dtype,
              "float32, float16, bfloat16, fp8_e4m3 or fp8_e5m2 [auto]");
  flags.count("--block-size N", engine.block_size, "Tokens in a block: 16, 32, ... 256");
  flags.count("--num-blocks,--num-gpu-blocks-override N", engine.num_blocks, "Blocks in the pool");
  flags.count("--kv-cache-memory-bytes SIZE", engine.kv_cache_memory_bytes,
              "Each rank's pool, such as 4G");
  flags.value("--gpu-memory-utilization,--device-memory-utilization F",
              engine.gpu_memory_utilization, "The share of a device's memory to use [0.9]");
  flags.value("--kv-offloading-size GIB", engine.kv_offloading_size,
              "Host memory for evicted blocks, over all ranks [0]");
  flags.toggle("--enable-prefix-caching,!--no-enable-prefix-caching", engine.enable_prefix_caching,
               "Reuse the blocks of prompts that start alike [on]");
}

/// NAME=PATH, or vLLM's JSON object.
LoraRequest parse_lora_module(const std::string& text) {
  if (text.starts_with('{')) {
    const Json json = parse_json(text, "--lora-modules");
    const Fields fields(json, "--lora-modules");
    return {.name = fields["name"].as_text(), .path = fields["path"].as_text()};
  }
  const size_t equals = text.find('=');
  if (equals == std::string::npos) {
    reject("--lora-modules has '{}', but takes NAME=PATH; if that is the model, put it first",
           text);
  }
  return {.name = text.substr(0, equals), .path = text.substr(equals + 1)};
}

void add_lora_flags(CLI::App& command, EngineOptions& engine) {
  const Flags flags(command, "LoRA adapters");
  flags.toggle("--enable-lora,!--no-enable-lora", engine.enable_lora, "Make room for adapters");
  const auto set_modules = [&engine](const std::vector<std::string>& given) {
    for (const std::string& text : given) engine.lora_modules.push_back(parse_lora_module(text));
  };
  flags
      .call<std::vector<std::string>>("--lora-modules NAME=PATH...", set_modules,
                                      "PEFT folders or hub names; implies --enable-lora")
      ->take_all();
  flags.count("--max-loras N", engine.max_loras, "Adapters in one step; any number may load [8]");
  flags.count("--max-lora-rank N", engine.max_lora_rank, "The largest rank of an adapter [16]");
}

std::pair<TokenId, float> parse_bias(const std::string& text) {
  std::pair<TokenId, float> bias;
  char equals = 0;
  std::istringstream stream(text);
  if (!(stream >> bias.first >> equals >> bias.second) || equals != '=' || !stream.eof()) {
    reject("--logit-bias is '{}', but must be a token id and a bias, such as 42=-1.5", text);
  }
  return bias;
}

/// Flags that each replace one field of the model's own sampling settings.
class SamplingEditor {
 public:
  SamplingEditor(CLI::App& command, SamplingFlags& sampling)
      : flags_(command, "Sampling (left out, as the model's generation_config.json says)"),
        sampling_(sampling) {}

  template <typename T, typename Field>
  CLI::Option* value(const std::string& usage, Field SamplingParams::* field,
                     const std::string& help) const {
    return flags_.call<T>(usage, setter<T>(field), help);
  }

  void biases(const std::string& usage, const std::string& help) const {
    const auto set = [edit = setter<std::map<TokenId, float>>(&SamplingParams::logit_bias)](
                         const std::vector<std::string>& texts) {
      std::map<TokenId, float> biases;
      for (const std::string& text : texts) biases.insert(parse_bias(text));
      edit(biases);
    };
    repeated(flags_.call<std::vector<std::string>>(usage, set, help))->delimiter(',');
  }

  void toggle(const std::string& names, bool SamplingParams::* field,
              const std::string& help) const {
    const auto given = std::make_shared<bool>(SamplingParams().*field);
    flags_.toggle(names, *given, help);
    sampling_.edits.emplace_back([=](SamplingParams& params) { params.*field = *given; });
  }

  /// One value each time that the flag is given, so that it cannot swallow MODEL.
  static CLI::Option* repeated(CLI::Option* option) {
    return option->allow_extra_args(false)->take_all();
  }

 private:
  template <typename T, typename Field>
  std::function<void(const T&)> setter(Field SamplingParams::* field) const {
    return [&edits = sampling_.edits, field](const T& given) {
      edits.emplace_back([=](SamplingParams& params) { params.*field = given; });
    };
  }

  Flags flags_;
  SamplingFlags& sampling_;
};

/// The schema itself, or the name of a file that holds it.
std::string read_schema(const std::string& given) {
  const size_t start = given.find_first_not_of(" \t\r\n");
  const bool is_inline = start != std::string::npos && given[start] == '{';
  std::string text = is_inline ? given : read_text_file(given);
  std::ignore = parse_json(text, is_inline ? "--json-schema" : given);
  return text;
}

void add_form_flags(CLI::App& command, SamplingFlags& sampling) {
  const auto form = std::make_shared<StructuredOutputs>();
  const Flags flags(command, "The form of the answer (one at most)");
  const std::vector<CLI::Option*> options = {
      flags.value("--json-schema SCHEMA", form->json, "JSON that fits; the schema, or its file"),
      flags.toggle("--json-object", form->json_object, "Any JSON object"),
      flags.value("--regex PATTERN", form->regex, "Text that matches"),
      flags.value("--grammar EBNF", form->grammar,
                  "Text of that grammar; the rules, or their file"),
      SamplingEditor::repeated(flags.value("--choice TEXT", form->choice, "One of those given"))};
  for (size_t i = 0; i < options.size(); ++i) {
    for (size_t j = 0; j < i; ++j) options[i]->excludes(options[j]);
  }
  sampling.edits.emplace_back([form](SamplingParams& params) {
    params.structured_outputs = *form;
    if (!form->json.empty()) params.structured_outputs.json = read_schema(form->json);
    if (!form->grammar.empty() && form->grammar.find("::=") == std::string::npos) {
      params.structured_outputs.grammar = read_text_file(form->grammar);
    }
  });
}

void add_trainer_flags(CLI::App& command, EngineOptions& engine) {
  const Flags flags(command, "For trainers");
  flags.toggle("--enable-return-routed-experts", engine.enable_return_routed_experts,
               "Each choice has the experts that its tokens were routed to");
  flags.toggle("--enable-sleep-mode", engine.enable_sleep_mode,
               "Changes nothing: it can always sleep");
}

}  // namespace

void add_rank_flags(CLI::App& command, EngineOptions& engine) {
  const Flags flags(command, "Ranks");
  flags.count("--tensor-parallel-size N", engine.tensor_parallel_size,
              "Or -tp N. Ranks in this process; under mpirun, its -np [1]");
  flags.count("--pipeline-parallel-size N", engine.pipeline_parallel_size,
              "Or -pp N. Stages of layers, each on -tp ranks [1]");
  flags.value("--device DEVICE", engine.device, "cpu or cuda; auto takes a GPU if it can [auto]");
  flags.count("--threads N", engine.threads, "CPU threads a rank [its share of the cores]");
  flags
      .value("--step-timeout SECONDS", engine.step_timeout,
             "A rank with no progress for so long fails the job [300]")
      ->check(CLI::PositiveNumber.description(""));
  flags.toggle("--enforce-eager", engine.enforce_eager, "Use no CUDA graphs");
  flags.toggle("--deterministic", engine.deterministic,
               "On GPUs too, the same bits for any batch and rank count");
}

void add_engine_flags(CLI::App& command, EngineOptions& engine) {
  add_model_flags(command, engine);
  add_rank_flags(command, engine);
  add_cache_flags(command, engine);
  add_trainer_flags(command, engine);
  add_lora_flags(command, engine);
  // `Arguments` has read the file by the time that this is parsed.
  command.add_option("--config", "Flags from a YAML file; the command line wins")
      ->type_name("FILE");
}

void add_seed_flag(CLI::App& command, EngineOptions& engine) {
  Flags(command).call<int64_t>(
      "--seed N", [&engine](const int64_t& seed) { engine.seed = seed; },
      "Seeds the requests that have none [random]");
}

void add_parser_flags(CLI::App& command, ChatParsers& parsers) {
  const Flags flags(command, "Tools and reasoning");
  const auto add = [&](const std::string& usage, std::string& name, const std::string& help) {
    const auto set = [&parsers, &name](const std::string& given) {
      name = given;
      parsers.check();
    };
    flags.call<std::string>(usage, set, help);
  };
  add("--tool-call-parser NAME", parsers.tool_call_parser,
      "hermes, qwen3_coder and so on [from the chat template]");
  add("--reasoning-parser NAME", parsers.reasoning_parser,
      "qwen3, none and so on [from the chat template]");
  add("--default-chat-template-kwargs JSON", parsers.default_chat_template_kwargs,
      "Template variables for chats that do not set them");
  flags.toggle("--trust-special-tokens", parsers.trust_special_tokens,
               "Let a chat's text spell special tokens, and so forge turns");
}

void add_sampling_flags(CLI::App& command, SamplingFlags& sampling,
                        const std::string& default_length) {
  const SamplingEditor flags(command, sampling);
  using P = SamplingParams;
  flags.value<int>("--max-tokens N", &P::max_tokens, "The longest answer [" + default_length + "]");
  flags.value<int>("--min-tokens N", &P::min_tokens, "The shortest answer");
  flags.value<float>("--temperature T", &P::temperature, "0 always takes the likeliest token");
  flags.value<int>("--top-k K", &P::top_k, "Keep the K likeliest tokens");
  flags.value<float>("--top-p P", &P::top_p, "Keep the likeliest tokens that add up to P");
  flags.value<float>("--min-p P", &P::min_p, "Keep tokens at least P times as likely as the best");
  flags.value<int64_t>("--seed N", &P::seed, "The same seed gives the same answer");
  flags.value<float>("--presence-penalty X", &P::presence_penalty, "For a token already used");
  flags.value<float>("--frequency-penalty X", &P::frequency_penalty, "For each use of a token");
  flags.value<float>("--repetition-penalty X", &P::repetition_penalty, "A factor; 1 is none");
  flags.biases("--logit-bias ID=BIAS", "Add to a token's logit");
  SamplingEditor::repeated(
      flags.value<std::vector<std::string>>("--stop TEXT", &P::stop, "End before this text"));
  SamplingEditor::repeated(flags.value<std::vector<TokenId>>("--stop-token-ids ID,ID",
                                                             &P::stop_token_ids, "End at these"))
      ->delimiter(',');
  flags.toggle("--ignore-eos", &P::ignore_eos, "Go on past the model's end token");
  flags.toggle("--skip-special-tokens,!--no-skip-special-tokens", &P::skip_special_tokens,
               "Leave special tokens out of the text [on]");
  add_form_flags(command, sampling);
}

void add_choice_flags(CLI::App& command, SamplingFlags& sampling) {
  const SamplingEditor flags(command, sampling);
  flags.value<int>("-n,--n N", &SamplingParams::n, "Answers to print, one after another");
  flags.value<int>("--logprobs N", &SamplingParams::logprobs,
                   "Print each token as JSON, with the N likeliest");
  flags.value<int>("--prompt-logprobs N", &SamplingParams::prompt_logprobs,
                   "The same for the prompt's tokens");
}

}  // namespace lockstep::cli
