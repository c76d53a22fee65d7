#pragma once

#include "kernels/cpu/simd/formats.h"
#include "kernels/cpu/simd/kernels.h"
#include "kernels/expert_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {

HWY_INLINE Floats sigmoid_of(Floats x) {
  const Floats small = exponential(hn::Neg(hn::Abs(x)));
  return hn::IfThenElse(x < splat(0), small, splat(1)) / (splat(1) + small);
}

/// One token's choice. Its keys are finite, so minus infinity can mark those that are out.
class TokenRouter {
 public:
  TokenRouter(const RouteArgs& args, int token)
      : args_(args), logits_(row_of<float>(args.logits, token)), experts_(args.logits.width) {}

  void choose(ExpertChoice* choices) {
    score();
    if (args_.kept_groups < args_.groups) drop_groups();
    float chosen = 0;
    for (int i = 0; i < args_.active; ++i) {
      const int expert = take_best(keys_, experts_);
      choices[i] = {expert, scores_[expert]};
      chosen += scores_[expert];
    }
    const float divisor = args_.renormalise ? chosen + 1e-20F : total_;
    for (int i = 0; i < args_.active; ++i) {
      choices[i].weight = choices[i].weight / divisor * args_.scale;
      if (args_.expert_scales != nullptr)
        choices[i].weight *= args_.expert_scales[choices[i].expert];
    }
    if (!args_.shared_gate) return;
    choices[args_.active] = {experts_, hn::GetLane(sigmoid_of(splat(logits_[experts_])))};
  }

 private:
  static float as_key(float value) {
    return value > -kLargest ? std::min(value, kLargest) : -kLargest;
  }

  static int take_best(float* keys, int count) {
    float* best = std::max_element(keys, keys + count);
    *best = -kInfinity;
    return static_cast<int>(best - keys);
  }

  void score() {
    const float largest = *std::max_element(logits_, logits_ + experts_);
    for (int i = 0; i < experts_; i += kLanes) {
      const Floats logits = load_some(logits_ + i, experts_ - i);
      const Floats scores = args_.sigmoid ? sigmoid_of(logits)
                                          : exponential(hn::Min(logits - splat(largest), splat(0)));
      store(hn::IfThenElse(hn::IsNaN(logits), logits, scores), scores_ + i);
    }
    total_ = args_.sigmoid ? 1 : 0;
    for (int i = 0; i < experts_; ++i) {
      const float bias = args_.choice_bias != nullptr ? args_.choice_bias[i] : 0;
      keys_[i] = as_key(args_.sigmoid ? scores_[i] + bias : logits_[i]);
      if (!args_.sigmoid) total_ += scores_[i];
    }
  }

  void drop_groups() {
    const int size = experts_ / args_.groups;
    float worth[kMostExperts];
    for (int group = 0; group < args_.groups; ++group) {
      float best = -kInfinity;
      float second = -kInfinity;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = std::max(second, std::min(best, keys_[i]));
        best = std::max(best, keys_[i]);
      }
      worth[group] = as_key(args_.groups_by_two ? best + second : best);
    }
    for (int i = 0; i < args_.kept_groups; ++i) take_best(worth, args_.groups);
    for (int group = 0; group < args_.groups; ++group) {
      if (worth[group] != -kInfinity) std::fill_n(keys_ + group * size, size, -kInfinity);
    }
  }

  static constexpr float kLargest = std::numeric_limits<float>::max();

  const RouteArgs& args_;
  const float* logits_;
  int experts_;
  float total_ = 0;  ///< What a softmax's scores are still to be divided by.
  float scores_[kMostExperts];
  float keys_[kMostExperts];
};

inline void route_tokens(Context& context, const RouteArgs& args) {
  const int per_token = args.active + (args.shared_gate ? 1 : 0);
  const int64_t cost = int64_t{args.logits.width} * args.active * kLanes;
  for_each_row(context.pool, args.logits.count, cost, [&](int token) {
    ExpertChoice* choices = args.choices + int64_t{token} * per_token;
    if (args.sequences != nullptr && args.sequences[token].query_len == 0) {
      std::fill_n(choices, per_token, ExpertChoice{.expert = -1});
    } else {
      TokenRouter(args, token).choose(choices);
    }
  });
  std::for_each_n(args.choices, int64_t{args.logits.count} * per_token, [&](ExpertChoice choice) {
    if (choice.expert >= 0 && choice.expert < args.logits.width) ++args.counts[choice.expert];
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
