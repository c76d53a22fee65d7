#pragma once

#include <lockstep/request.h>

#include <string>
#include <vector>

namespace lockstep {

/// The model as loaded, with every choice that the options left open.
struct ModelInfo {
  std::string name;    ///< The served name.
  std::string device;  ///< Rank 0's, in words.
  /// Equal where a request can move from one engine to the other. It differs if the weights,
  /// config, tokenizer, number formats, instruction set or seeded draw do; not with the rank count.
  std::string fingerprint;
  int ranks = 1;
  int vocab_size = 0;
  bool encoder_decoder = false;  ///< A prompt is then the encoder's input.
  int max_model_len = 0;
  int max_num_seqs = 0;
  int block_size = 0;
  int num_blocks = 0;
  SamplingParams default_sampling;  ///< From `generation_config.json`.
  int hidden_size = 0;              ///< The floats in one position's embedding.
  int max_num_batched_tokens = 0;
  int sliding_window = 0;            ///< If every layer has one, the widest. Otherwise 0.
  std::vector<TokenId> end_tokens;   ///< Those with which the model ends an answer.
  TokenId decoder_start_token = -1;  ///< An encoder-decoder's first decoder input.
  /// With `longrope`, a sequence that outgrows this has other keys from its start. Otherwise 0.
  int short_context = 0;
  /// For answers that are stored: mark each with the first, and keep one that bears any. They
  /// differ if the weights, config, tokenizer or the formats that were asked for do. The first is
  /// the same on any machine, and in a later release with other defaults.
  std::vector<std::string> stamps;
  bool takes_embeddings = true;  ///< In place of tokens.
  /// What each running sequence takes for a recurrent state. The pool has one beyond `num_blocks`.
  int state_blocks = 0;
  std::vector<std::string> aliases;  ///< Other names that a request may give.
  bool processed_logprobs = false;   ///< See `EngineOptions::logprobs_mode`.
  int max_loras = 0;                 ///< 0 unless adapters are enabled.
  int max_lora_rank = 0;
  // The shape of `Output::routed_experts`. They are 0 without `enable_return_routed_experts`.
  int routed_layers = 0;  ///< Those that have experts.
  int experts_per_token = 0;
  int num_experts = 0;  ///< In a layer.
};

}  // namespace lockstep
