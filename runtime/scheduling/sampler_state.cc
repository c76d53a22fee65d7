#include "runtime/scheduling/sampler_state.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include "core/arithmetic.h"
#include "kernels/sample_rules.h"

namespace lockstep {
namespace {

auto place_of(TokenId token, auto& adjustments) {
  return std::ranges::lower_bound(adjustments, token, {}, &TokenAdjustment::token);
}

/// Whether the biases forbid every token that the mask allows.
bool forbid_all(const std::map<TokenId, float>& biases, std::span<const uint32_t> mask) {
  int allowed = 0;
  for (const uint32_t word : mask) allowed += std::popcount(word);
  for (const auto& [token, bias] : biases) {
    allowed -= std::isinf(bias) && allows(mask, token);
  }
  return allowed == 0;
}

/// Adds to the adjustments from `first` on, which are sorted and stay so.
void add_biases(const std::map<TokenId, float>& biases, std::vector<TokenAdjustment>& adjustments,
                size_t first) {
  const size_t count = adjustments.size() - first;
  for (const auto& [token, bias] : biases) {
    const std::span<TokenAdjustment> own = std::span(adjustments).subspan(first, count);
    if (const auto place = place_of(token, own); place != own.end() && place->token == token) {
      place->bias += bias;
    } else {
      adjustments.push_back({.token = token, .bias = bias});
    }
  }
  std::ranges::sort(std::span(adjustments).subspan(first), {}, &TokenAdjustment::token);
}

}  // namespace

uint64_t draw_noise(uint64_t seed, int choice, int position) {
  const uint64_t counter = static_cast<uint64_t>(choice) << 32 | static_cast<uint32_t>(position);
  return split_mix(split_mix(seed) ^ split_mix(~counter));
}

SampleRow draw_at(const Task& task, int choice, int position) {
  const SamplingParams& sampling = task.sampling;
  return {.noise = draw_noise(task.seed, choice, position),
          .temperature = sampling.temperature,
          .min_p = sampling.min_p,
          .top_k = std::max(sampling.top_k, 0),
          .top_p = sampling.top_p,
          .repetition_penalty = sampling.repetition_penalty,
          .frequency_penalty = sampling.frequency_penalty,
          .presence_penalty = sampling.presence_penalty};
}

SamplerState::SamplerState(const Task& task, int choice)
    : task_(task),
      choice_(choice),
      mask_(task.grammar ? std::make_shared<TokenMask>(task) : nullptr),
      thinking_budget_(task.thinking_budget),
      next_is_forced_(task.forced_first) {}

bool SamplerState::penalised() const {
  const SamplingParams& sampling = task_.sampling;
  return sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 ||
         sampling.presence_penalty != 0;
}

TokenAdjustment& SamplerState::adjustment(TokenId token) {
  const auto place = place_of(token, adjustments_);
  if (place != adjustments_.end() && place->token == token) return *place;
  return *adjustments_.insert(place, {.token = token});
}

// Not in the constructor, so that a request costs nothing while it waits.
void SamplerState::note_request() {
  noted_request_ = true;
  for (const auto& [token, bias] : task_.sampling.logit_bias) adjustment(token).bias = bias;
  if (task_.sampling.repetition_penalty != 1) {
    std::vector<TokenId> prompt = task_.prompt;
    std::ranges::sort(prompt);  // So that each goes in near the end.
    for (const TokenId token : prompt) {
      if (token != kEmbedded) adjustment(token).in_prompt = 1;
    }
  }
  if (task_.sampling.min_tokens > 0) {
    for (const TokenId token : task_.end_tokens) adjustment(token);
  }
  if (!task_.sampling.allowed_token_ids.empty()) allowed_.resize(ceil_div(task_.vocab_size, 32));
  for (const TokenId token : task_.sampling.allowed_token_ids) {
    allowed_[token / 32] |= 1U << token % 32;
  }
}

void SamplerState::add_generated(TokenId token) {
  if (penalised()) ++adjustment(token).generated;
  const bool forced = std::exchange(next_is_forced_, false);
  if (mask_ && !forced) mask_->accept(token);
  if (thinking_budget_) thinking_budget_->add(token);
}

void SamplerState::add_draft(TokenId token) {
  if (penalised()) ++adjustment(token).generated;
  if (thinking_budget_) thinking_budget_->add(token);
  ++drafted_;
}

bool SamplerState::prepare_mask(const MaskRunner& runner) {
  if (!mask_) return true;
  if (mask_->request()) runner ? runner(mask_) : mask_->compute();
  return mask_->ready();
}

std::span<const uint32_t> SamplerState::add_mask(bool may_end, StepPlan& plan) {
  const size_t first = plan.masks.size();
  plan.masks.resize(first + ceil_div(task_.vocab_size, 32));
  const std::span<uint32_t> words = std::span(plan.masks).subspan(first);
  std::ranges::copy(mask_ ? mask_->words(drafted_) : std::span<const uint32_t>(allowed_),
                    words.begin());
  if (!may_end) {
    for (const TokenId token : task_.end_tokens) words[token / 32] &= ~(1U << token % 32);
  }
  exhausted_ = mask_ && std::ranges::all_of(words, std::logical_not()) && mask_->complete();
  return words;
}

TokenId SamplerState::forced_token(int position, std::span<const uint32_t> mask) const {
  if (position == 1 && task_.forced_first) return *task_.forced_first;
  const std::optional<TokenId> closing =
      thinking_budget_ ? thinking_budget_->forced() : std::nullopt;
  // A call that was opened within the reasoning must be finished first.
  return closing && (!mask_ || allows(mask, *closing)) ? *closing : -1;
}

SampleRow SamplerState::row(std::span<const TokenId> tokens, int position, int pending,
                            StepPlan& plan) {
  if (!noted_request_) note_request();
  const SamplingParams& sampling = task_.sampling;
  std::vector<TokenAdjustment>& adjustments = plan.adjustments;
  const size_t first = adjustments.size();
  adjustments.insert(adjustments.end(), adjustments_.begin(), adjustments_.end());
  const bool may_end = position - task_.prompt_length() >= sampling.min_tokens;
  if (!may_end) {
    const std::span<TokenAdjustment> own = std::span(adjustments).subspan(first);
    for (const TokenId token : task_.end_tokens) {
      place_of(token, own)->bias = kForbidden;
    }
  }
  const auto first_mask = static_cast<int32_t>(plan.masks.size());
  const bool masked = mask_ || !allowed_.empty();
  const std::span<const uint32_t> mask = masked ? add_mask(may_end, plan) : std::span<uint32_t>();
  // An answer is sure to fit its constraint, so the rules give way where they would end it.
  const std::map<TokenId, float> biases = rule_biases(task_, tokens, position);
  if (!biases.empty() && !(masked && forbid_all(biases, mask)))
    add_biases(biases, adjustments, first);
  SampleRow sample = draw_at(task_, choice_, position);
  sample.first_adjustment = static_cast<int32_t>(first);
  sample.adjustment_count = static_cast<int32_t>(adjustments.size() - first);
  sample.pending = penalised() ? pending : -1;
  sample.forced_token = forced_token(position, mask);
  sample.top_count = sampling.logprobs.value_or(-1);
  sample.first_mask = masked ? first_mask : -1;
  sample.processed = task_.processed_logprobs ? 1 : 0;
  return sample;
}

}  // namespace lockstep
