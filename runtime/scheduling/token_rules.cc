#include "runtime/scheduling/token_rules.h"

#include <algorithm>

#include "runtime/scheduling/task.h"

namespace lockstep {
namespace {

/// Forbids each token with which `tokens` would end in a run of `size` that `source` has.
void forbid_repeats(std::span<const TokenId> source, std::span<const TokenId> tokens, size_t size,
                    std::map<TokenId, float>& biases) {
  if (size == 0 || tokens.size() + 1 < size) return;
  const std::span<const TokenId> start = tokens.last(size - 1);
  for (size_t first = 0; first + size <= source.size(); ++first) {
    const TokenId next = source[first + size - 1];
    if (next != kEmbedded && std::ranges::equal(source.subspan(first, size - 1), start)) {
      biases[next] = kForbidden;
    }
  }
}

}  // namespace

std::map<TokenId, float> rule_biases(const Task& task, std::span<const TokenId> tokens,
                                     int position) {
  std::map<TokenId, float> biases;
  forbid_repeats(tokens, tokens, task.no_repeat_ngram_size(), biases);
  const auto answer = tokens.subspan(std::min(task.prompt.size(), tokens.size()));
  for (const std::vector<TokenId>& run : task.bad_words) {
    const auto before = std::span(run).first(run.size() - 1);
    if (answer.size() >= before.size() && std::ranges::equal(answer.last(before.size()), before)) {
      biases[run.back()] = kForbidden;
    }
  }
  if (!task.rules) return biases;
  forbid_repeats(task.encoder_input, tokens, task.rules->encoder_no_repeat_ngram_size, biases);
  for (const auto& [run, bias] : task.rules->biases) {
    const auto before = std::span(run).first(run.size() - 1);
    if (before.empty() ||
        (tokens.size() >= run.size() && std::ranges::equal(tokens.last(before.size()), before))) {
      biases[run.back()] += bias;
    }
  }
  if (position == task.prompt_length() + task.forced_first.has_value()) {
    for (const TokenId token : task.rules->suppressed_first) biases[token] = kForbidden;
  }
  return biases;
}

}  // namespace lockstep
