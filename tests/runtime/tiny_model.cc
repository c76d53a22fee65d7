#include "tests/runtime/tiny_model.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>

namespace lockstep {
namespace {

constexpr int kHidden = TinyModel::kHidden;
constexpr int kMlp = 160;

class Tensors {
 public:
  /// A vector if there are no `columns`.
  std::vector<float> add(const std::string& name, int rows, int columns = 0) {
    std::vector<float> values(rows * std::max(columns, 1));
    std::uniform_real_distribution<float> draw(columns > 0 ? -0.3F : 0.8F,
                                               columns > 0 ? 0.3F : 1.2F);
    for (float& value : values) value = draw(random_);
    const size_t first = data_.size();
    data_.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    header_ += (header_.empty() ? "{\"" : ",\"") + name + R"(.weight":{"dtype":"F32","shape":[)" +
               std::to_string(rows) + (columns > 0 ? "," + std::to_string(columns) : "") +
               R"(],"data_offsets":[)" + std::to_string(first) + "," +
               std::to_string(data_.size()) + "]}";
    return values;
  }

  void save(const std::filesystem::path& path) const {
    const uint64_t size = header_.size() + 1;
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(&size), sizeof(size)) << header_ << "}" << data_;
  }

 private:
  std::mt19937 random_{1};
  std::string header_;
  std::string data_;
};

std::string add_llama(Tensors& tensors, TinyModel::Kind kind) {
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    tensors.add(layer + "input_layernorm", kHidden);
    tensors.add(layer + "self_attn.q_proj", kHidden, kHidden);
    tensors.add(layer + "self_attn.k_proj", 16, kHidden);
    tensors.add(layer + "self_attn.v_proj", 16, kHidden);
    tensors.add(layer + "self_attn.o_proj", kHidden, kHidden);
    tensors.add(layer + "post_attention_layernorm", kHidden);
    tensors.add(layer + "mlp.gate_proj", kMlp, kHidden);
    tensors.add(layer + "mlp.up_proj", kMlp, kHidden);
    tensors.add(layer + "mlp.down_proj", kHidden, kMlp);
  }
  tensors.add("model.norm", kHidden);
  std::string start = R"({"model_type": "llama",)";
  if (kind == TinyModel::Kind::windowed)
    start = R"({"model_type": "mistral", "sliding_window": 20,)";
  if (kind == TinyModel::Kind::mixed_windows) {
    start = R"({"model_type": "mistral", "sliding_window": 20,
                "layer_types": ["sliding_attention", "full_attention"],)";
  }
  if (kind == TinyModel::Kind::recurrent) {  // It runs only with dummy weights.
    start = R"({"model_type": "qwen3_5_text", "full_attention_interval": 2, "head_dim": 16,
                "linear_num_key_heads": 1, "linear_num_value_heads": 3,
                "linear_key_head_dim": 8, "linear_value_head_dim": 8,)";
  }
  if (kind == TinyModel::Kind::experts)  // So does this.
    start = R"({"model_type": "qwen2_moe", "moe_intermediate_size": 136, "num_experts": 6,
                "shared_expert_intermediate_size": 40,)";
  if (kind == TinyModel::Kind::sparse) {  // And this.
    start = R"({"model_type": "deepseek_v32", "q_lora_rank": 32, "kv_lora_rank": 64,
                "index_n_heads": 2, "index_topk": 20,)";
  }
  if (kind == TinyModel::Kind::longrope) {
    start += R"("original_max_position_embeddings": 40, "rope_scaling": {"type": "longrope",
                "short_factor": [1, 1, 1, 1, 1, 1, 1, 1], "long_factor": [2, 3, 4, 5, 6, 7, 8, 9]},)";
  }
  return start +
         R"("hidden_size": 48, "intermediate_size": 160, "vocab_size": 199, "num_hidden_layers": 2,
            "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true,
            "max_position_embeddings": 65536})";
}

std::string add_t5(Tensors& tensors) {
  for (const std::string stack : {"encoder", "decoder"}) {
    int index = 0;
    const auto add_layer = [&] {
      std::string name = stack + ".block.0.layer." + std::to_string(index++) + ".";
      tensors.add(name + "layer_norm", kHidden);
      return name;
    };
    for (const char* kind : {"SelfAttention.", "EncDecAttention."}) {
      const std::string attention = add_layer() + kind;
      for (const char* part : {"q", "k", "v", "o"}) tensors.add(attention + part, kHidden, kHidden);
      if (index == 1) tensors.add(attention + "relative_attention_bias", 32, 3);
      if (stack == "encoder") break;
    }
    const std::string mlp = add_layer() + "DenseReluDense.";
    tensors.add(mlp + "wi", kMlp, kHidden);
    tensors.add(mlp + "wo", kHidden, kMlp);
    tensors.add(stack + ".final_layer_norm", kHidden);
  }
  return R"({"model_type": "t5", "d_model": 48, "d_kv": 16, "d_ff": 160, "num_heads": 3,
             "num_layers": 1, "vocab_size": 199, "decoder_start_token_id": 0})";
}

}  // namespace

TinyModel::TinyModel(Kind kind) {
  std::string pattern = testing::TempDir() + "lockstep-XXXXXX";
  folder_ = mkdtemp(pattern.data());
  Tensors tensors;
  table_ = tensors.add(kind == Kind::t5 ? "shared" : "model.embed_tokens", kVocabulary, kHidden);
  std::ofstream(folder_ / "config.json")
      << (kind == Kind::t5 ? add_t5(tensors) : add_llama(tensors, kind));
  tensors.save(folder_ / "model.safetensors");
}

EngineOptions TinyModel::options(int ranks) const {
  return {.model = folder_,
          .skip_tokenizer_init = true,
          .tensor_parallel_size = ranks,
          .device = "cpu",
          .threads = 1,
          .num_blocks = 64};
}

std::vector<float> TinyModel::embeddings(std::span<const TokenId> tokens) const {
  std::vector<float> rows;
  for (const TokenId token : tokens) {
    rows.insert(rows.end(), table_.begin() + token * kHidden,
                table_.begin() + (token + 1) * kHidden);
  }
  return rows;
}

std::vector<TokenId> made_up_prompt(int length, int seed) {
  std::mt19937 random(seed);
  std::vector<TokenId> prompt(length);
  for (TokenId& token : prompt) token = static_cast<TokenId>(random() % TinyModel::kVocabulary);
  return prompt;
}

SamplingParams fussy_sampling(int max_tokens) {
  return {.max_tokens = max_tokens,
          .top_p = 0.9F,
          .seed = 7,
          .presence_penalty = 0.7F,
          .frequency_penalty = 0.9F,
          .logit_bias = {{5, 4}},
          .ignore_eos = true,
          .logprobs = 2};
}

void add_output(Answers& answers, const Output& output) {
  for (const PositionLogprobs& each : output.logprobs) {
    answers[output.choice].emplace_back(each.chosen.token, each.chosen.logprob);
  }
}

Answers answers_of(Engine& engine, Request request) {
  const RequestId id = engine.submit(std::move(request));
  Answers answers;
  for (bool last = false; !last;) {
    for (const Output& output : engine.poll(id, std::chrono::milliseconds::max())) {
      EXPECT_EQ(output.error, "");
      add_output(answers, output);
      last = output.last;
    }
  }
  return answers;
}

}  // namespace lockstep
