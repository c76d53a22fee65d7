#include "runtime/executor/model_proposer.h"

#include <algorithm>
#include <utility>

#include "runtime/models/draft_spec.h"
#include "runtime/models/model.h"

namespace lockstep {
namespace {

/// What a round costs however small the drafter is: its plan, its draw and the wait for that.
constexpr double kRoundOverhead = 0.03;

/// A decode takes as long as its weights take to read.
double relative_cost(const ModelSpec& target, const WeightFormat& format, int ranks) {
  const DraftSpec& draft = *target.draft;
  const ModelShard whole(target, {.format = format});
  double bytes =
      ModelShard(draft.model, {.format = draft.format(format.type)}).needs.bytes_per_step;
  if (draft.model.mtp) {
    const VocabularyWeights& shared = whole.vocabulary;
    bytes += static_cast<double>(shared.head.value_or(shared.embedding).kept_bytes(format));
  }
  return kRoundOverhead + bytes * (draft.alone ? ranks : 1) / whole.needs.bytes_per_step;
}

}  // namespace

ModelProposer::ModelProposer(const ModelSpec& target, const Settings& settings, int ranks,
                             Runner run)
    : run_(std::move(run)),
      shift_(feeds_mtp_head(target) ? 1 : 0),
      vocab_size_(std::min(target.vocab_size, target.draft->model.vocab_size)),
      context_(target.draft->context(settings.max_model_len)),
      cost_(relative_cost(target, settings.weights, ranks)),
      plan_(settings.cache) {}

int ModelProposer::drafting_position(const DraftRequest& request) const {
  return static_cast<int>(request.sequence->tokens.size() + request.drafts.size()) - 1 - shift_;
}

bool ModelProposer::wants_more(const DraftRequest& request) const {
  return std::ssize(request.drafts) < request.wanted && drafting_position(request) < context_;
}

// A model goes on to the token that was just sampled, which a head has beside the last row.
int ModelProposer::first_round_end(const DraftRequest& request) const {
  return wants_more(request) ? drafting_position(request) + 1
                             : std::min(request.position + request.count, context_);
}

void ModelProposer::propose(std::span<DraftRequest> requests) {
  plan_.clear();
  sampled_.clear();
  for (const bool single : {true, false}) {
    for (DraftRequest& request : requests) {
      const int count = first_round_end(request) - request.position;
      if (count > 0 && (count == 1) == single) add_accepted(request);
    }
  }
  while (!plan_.tokens.empty()) {
    const StepResult result = run_(plan_);
    plan_.clear();
    last_sampled_.swap(sampled_);
    sampled_.clear();
    for (int sample = 0; sample < std::ssize(last_sampled_); ++sample) {
      DraftRequest& request = *last_sampled_[sample];
      const TokenId token = result.chosen[sample].token;
      if (token == kNoToken || token >= vocab_size_) continue;
      request.drafts.push_back(token);
      if (!wants_more(request) || request.sequence->task->ends_with(token)) continue;
      if (shift_ > 0) plan_.hidden_rows.push_back(-1 - sample);
      add_chunk(request, {&token, 1}, drafting_position(request));
    }
  }
}

void ModelProposer::add_accepted(DraftRequest& request) {
  const std::vector<TokenId>& tokens = request.sequence->tokens;
  const int last = static_cast<int>(tokens.size()) - 1;
  tokens_.clear();
  for (int position = request.position; position < first_round_end(request); ++position) {
    // Every position needs keys, for later prefix hits. So another token stands in for a host's
    // embedding, and for the one after a prompt that has no answer.
    const TokenId token = tokens[std::min(position + shift_, last)];
    tokens_.push_back(token == kEmbedded ? 0 : token);
    if (shift_ > 0) plan_.hidden_rows.push_back(request.first_row + position - request.position);
  }
  add_chunk(request, tokens_, request.position);
}

void ModelProposer::add_chunk(DraftRequest& request, std::span<const TokenId> tokens,
                              int position) {
  const Sequence& sequence = *request.sequence;
  plan_.add_chunk({.tokens = tokens,
                   .position = position,
                   .tables = sequence.tables,
                   .short_rope = sequence.task->short_context > 0 && !sequence.long_rope});
  if (!wants_more(request)) return;
  plan_.add_sample(static_cast<int>(plan_.tokens.size()) - 1, sample_for(request));
  sampled_.push_back(&request);
}

// The target's own draw at that position, noise and penalties included, so that the two agree
// wherever their logits are close.
SampleRow ModelProposer::sample_for(const DraftRequest& request) {
  const Sequence& sequence = *request.sequence;
  std::vector<TokenAdjustment>& all = plan_.adjustments;
  const auto first = static_cast<int32_t>(all.size());
  for (const TokenAdjustment& adjustment : sequence.sampler.adjustments()) {
    if (adjustment.token < vocab_size_) all.push_back(adjustment);
  }
  for (const TokenId token : request.drafts) {
    auto place = std::ranges::lower_bound(all.begin() + first, all.end(), token, {},
                                          &TokenAdjustment::token);
    if (place == all.end() || place->token != token) place = all.insert(place, {.token = token});
    ++place->generated;
  }
  const auto position = static_cast<int>(sequence.tokens.size() + request.drafts.size());
  SampleRow sample = draw_at(*sequence.task, sequence.choice, position);
  sample.first_adjustment = first;
  sample.adjustment_count = static_cast<int32_t>(all.size()) - first;
  return sample;
}

}  // namespace lockstep
