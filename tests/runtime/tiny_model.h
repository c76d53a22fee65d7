#pragma once

#include <lockstep/engine.h>

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

/// A model folder with seeded weights and no tokenizer, which lasts as long as this does.
class TinyModel {
 public:
  enum class Kind { llama, windowed, mixed_windows, longrope, t5, recurrent, experts, sparse };
  static constexpr int kHidden = 48;
  static constexpr int kVocabulary = 199;
  static constexpr int kWindow = 20;
  static constexpr int kShortContext = 40;

  explicit TinyModel(Kind kind = Kind::llama);
  ~TinyModel() { std::filesystem::remove_all(folder_); }
  TinyModel(const TinyModel&) = delete;
  TinyModel& operator=(const TinyModel&) = delete;

  /// For the CPU, with 64 blocks of 16 tokens.
  EngineOptions options(int ranks = 1) const;
  /// The rows of the embedding table, as written to the file.
  std::vector<float> embeddings(std::span<const TokenId> tokens) const;

 private:
  std::filesystem::path folder_;
  std::vector<float> table_;
};

/// Tokens that differ with `seed`.
std::vector<TokenId> made_up_prompt(int length, int seed = 0);

/// A choice's tokens, each with its log-probability: equal only if the bits are.
using Answer = std::vector<std::pair<TokenId, float>>;
using Answers = std::map<int, Answer>;

/// Sampling in which every setting that depends on the history matters.
SamplingParams fussy_sampling(int max_tokens);
void add_output(Answers& answers, const Output& output);
/// Submits a request to an engine with its own thread, and polls to its end.
Answers answers_of(Engine& engine, Request request);

}  // namespace lockstep
