#include "runtime/python/requests.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "core/fail.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;

constexpr std::array kFinishReasons = {"", "stop", "length", "abort", "error"};

std::optional<int> optional_integer(const Arguments& given, const char* name) {
  return given.has(name) ? std::optional(given.integer(name)) : std::nullopt;
}

/// For each position, (token, logprob, rank) of the chosen token and then of the likeliest.
nb::list to_list(std::span<const PositionLogprobs> positions) {
  nb::list all;
  for (const PositionLogprobs& position : positions) {
    nb::list entries;
    const auto add = [&](const TokenLogprob& entry) {
      entries.append(nb::make_tuple(entry.token, entry.logprob, entry.rank));
    };
    add(position.chosen);
    for (const TokenLogprob& entry : position.top) add(entry);
    all.append(entries);
  }
  return all;
}

void add_parts(const Output& output, ChatParser& parser, nb::dict& fields) {
  const ChatDelta parts = parser.push(output.text, output.finish_reason);
  nb::list calls;
  for (const ToolCall& call : parts.tool_calls) {
    calls.append(
        nb::make_tuple(to_str(call.id), to_str(call.name), to_str(call.arguments), call.index));
  }
  fields["content"] = to_str(parts.content);
  fields["reasoning"] = to_str(parts.reasoning);
  fields["tool_calls"] = calls;
}

}  // namespace

EngineOptions read_options(const Arguments& given) {
  EngineOptions options;
  options.model = given.text("model");
  options.revision = given.text("revision");
  options.load_format = given.text("load_format");
  options.skip_tokenizer_init = given.flag("skip_tokenizer_init");
  options.chat_template = given.text("chat_template");
  options.served_model_name = given.text("served_model_name");
  options.device = given.text("device");
  options.enforce_eager = given.flag("enforce_eager");
  options.deterministic = given.flag("deterministic");
  options.enable_sleep_mode = given.flag("enable_sleep_mode");
  options.enable_return_routed_experts = given.flag("enable_return_routed_experts");
  options.dtype = given.text("dtype");
  options.kv_cache_dtype = given.text("kv_cache_dtype");
  options.quantization = given.text("quantization");
  options.gpu_memory_utilization = given.real64("gpu_memory_utilization");
  if (given.has("kv_offloading_size"))
    options.kv_offloading_size = given.real64("kv_offloading_size");
  options.enable_prefix_caching = given.flag("enable_prefix_caching");
  options.scheduling_policy = given.text("scheduling_policy");
  options.logprobs_mode = given.text("logprobs_mode");
  options.tokenizer = given.text("tokenizer");
  options.tokenizer_revision = given.text("tokenizer_revision");
  options.download_dir = given.text("download_dir");
  options.kv_events_config = given.text("kv_events_config");
  options.hf_overrides = given.text("hf_overrides");
  options.speculative_config = given.text("speculative_config");
  options.generation_config = given.text("generation_config");
  options.override_generation_config = given.text("override_generation_config");
  options.metrics_prefix = given.text("metrics_prefix");
  const auto count = [&](const char* name) { return optional_integer(given, name).value_or(0); };
  options.tensor_parallel_size = count("tensor_parallel_size");
  options.pipeline_parallel_size = count("pipeline_parallel_size");
  options.threads = count("threads");
  options.block_size = count("block_size");
  options.num_blocks = count("num_gpu_blocks_override");
  options.max_model_len = count("max_model_len");
  options.max_num_seqs = count("max_num_seqs");
  options.max_num_batched_tokens = count("max_num_batched_tokens");
  options.enable_lora = given.flag("enable_lora");
  options.max_loras = count("max_loras");
  options.max_lora_rank = count("max_lora_rank");
  if (given.has("step_timeout")) options.step_timeout = given.real64("step_timeout");
  if (given.has("kv_cache_memory_bytes")) {
    options.kv_cache_memory_bytes = given.unsigned64("kv_cache_memory_bytes");
  }
  return options;
}

SamplingParams read_sampling(const Arguments& given) {
  SamplingParams sampling;
  sampling.n = given.integer("n");
  sampling.max_tokens = optional_integer(given, "max_tokens");
  sampling.min_tokens = given.integer("min_tokens");
  sampling.temperature = given.real("temperature");
  sampling.top_k = given.integer("top_k");
  sampling.top_p = given.real("top_p");
  sampling.min_p = given.real("min_p");
  if (given.has("seed")) sampling.seed = given.unsigned64("seed");
  sampling.presence_penalty = given.real("presence_penalty");
  sampling.frequency_penalty = given.real("frequency_penalty");
  sampling.repetition_penalty = given.real("repetition_penalty");
  sampling.logit_bias = given.reals_by_integer("logit_bias");
  sampling.stop = given.texts("stop");
  sampling.stop_token_ids = given.integers("stop_token_ids");
  sampling.include_stop_str_in_output = given.flag("include_stop_str_in_output");
  sampling.allowed_token_ids = given.integers("allowed_token_ids");
  if (given.has("allowed_token_ids") && sampling.allowed_token_ids.empty()) {
    reject("allowed_token_ids is empty; give at least one token id, or None");
  }
  sampling.bad_words = given.texts("bad_words");
  sampling.thinking_token_budget = optional_integer(given, "thinking_token_budget");
  sampling.routed_experts_prompt_start = given.integer("routed_experts_prompt_start");
  sampling.ignore_eos = given.flag("ignore_eos");
  sampling.skip_special_tokens = given.flag("skip_special_tokens");
  sampling.logprobs = optional_integer(given, "logprobs");
  sampling.prompt_logprobs = optional_integer(given, "prompt_logprobs");
  StructuredOutputs& form = sampling.structured_outputs;
  form.json = given.text("json");
  form.json_object = given.flag("json_object");
  form.regex = given.text("regex");
  form.choice = given.texts("choice");
  form.grammar = given.text("grammar");
  return sampling;
}

LoraRequest read_lora(const Arguments& given) {
  if (!given.has("lora_name")) return {};
  return {.name = given.text("lora_name"),
          .path = given.text("lora_path"),
          .id = static_cast<int64_t>(given.unsigned64("lora_int_id")),
          .load_inplace = given.flag("load_inplace")};
}

ChatRequest read_chat(const Arguments& given) {
  ChatRequest request;
  request.chat.messages_json = given.text("messages");
  request.chat.variables_json = given.text("chat_template_kwargs");
  request.chat.add_generation_prompt = given.flag("add_generation_prompt");
  request.chat.continue_final_message = given.flag("continue_final_message");
  request.tools_json = given.text("tools");
  request.tool_choice = given.text("tool_choice");
  request.tool_name = given.text("tool_name");
  request.parallel_tool_calls = given.flag("parallel_tool_calls");
  return request;
}

std::vector<float> read_embeddings(Arguments& given, int hidden_size) {
  const TensorView tensor = given.tensor("prompt_embeds");
  if (tensor.dtype != DType::float32 || tensor.device != kHostDevice) {
    reject("prompt_embeds must be from PyTorch or NumPy, or else be float32 on the CPU");
  }
  if (tensor.shape.size() != 2 || tensor.shape[0] == 0 || tensor.shape[1] != hidden_size) {
    reject("prompt_embeds has the shape ({}), but must be (positions, {})",
           fmt::join(tensor.shape, ", "), hidden_size);
  }
  std::vector<float> values;
  values.reserve(tensor.shape[0] * hidden_size);
  const auto* data = static_cast<const float*>(tensor.data);
  for (int64_t row = 0; row < tensor.shape[0]; ++row) {
    for (int64_t column = 0; column < hidden_size; ++column) {
      values.push_back(data[row * tensor.strides[0] + column * tensor.strides[1]]);
    }
  }
  return values;
}

nb::str to_str(std::string_view text) {
  PyObject* made =
      PyUnicode_DecodeUTF8(text.empty() ? "" : text.data(), std::ssize(text), "replace");
  if (made == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(made);
}

nb::list to_list(std::span<const TokenId> tokens) {
  nb::list list;
  for (const TokenId token : tokens) list.append(token);
  return list;
}

nb::dict to_dict(const SamplingParams& sampling) {
  nb::dict fields;
  fields["temperature"] = sampling.temperature;
  fields["top_p"] = sampling.top_p;
  fields["min_p"] = sampling.min_p;
  fields["top_k"] = sampling.top_k;
  fields["repetition_penalty"] = sampling.repetition_penalty;
  fields["presence_penalty"] = sampling.presence_penalty;
  fields["frequency_penalty"] = sampling.frequency_penalty;
  fields["min_tokens"] = sampling.min_tokens;
  if (sampling.max_tokens) fields["max_tokens"] = *sampling.max_tokens;
  nb::list stops;
  for (const std::string& stop : sampling.stop) stops.append(to_str(stop));
  if (!sampling.stop.empty()) fields["stop"] = stops;
  return fields;
}

nb::dict to_dict(const Output& output, ChatParser* parser) {
  nb::dict fields;
  fields["request"] = output.request;
  fields["choice"] = output.choice;
  fields["last"] = output.last;
  fields["tokens"] = to_list(std::span(output.tokens));
  fields["text"] = to_str(output.text);
  fields["logprobs"] = to_list(std::span(output.logprobs));
  fields["prompt_logprobs"] = to_list(std::span(output.prompt_logprobs));
  fields["cached_tokens"] = output.cached_tokens;
  fields["finish_reason"] = to_str(kFinishReasons.at(static_cast<size_t>(output.finish_reason)));
  if (const auto experts = std::as_bytes(std::span(output.routed_experts)); !experts.empty())
    fields["routed_experts"] = nb::bytes(experts.data(), experts.size());
  if (output.stop_string) fields["stop_reason"] = to_str(*output.stop_string);
  if (output.stop_token) fields["stop_reason"] = *output.stop_token;
  if (parser != nullptr) add_parts(output, *parser, fields);
  return fields;
}

}  // namespace lockstep::python
