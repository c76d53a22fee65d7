#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "kvcache/host_tier.h"
#include "runtime/scheduling/prefix_mover.h"
#include "runtime/scheduling/scheduler.h"

namespace lockstep {

/// Stands for a token whose values are NaN. As in the kernels, it spoils all of its chunk, and so
/// does any spoilt slot that the chunk reads.
inline constexpr TokenId kPoison = 666;

/// The first key that the query at `position` sees.
inline int window_start(int position, int window) {
  return window > 0 ? std::max(0, position + 1 - window) : 0;
}

/// A decoder group for each window.
inline CacheLayout layout_of(int block_size, const std::vector<int>& windows = {0}) {
  CacheLayout layout{.block_size = block_size, .groups = {}};
  for (const int window : windows) layout.groups.push_back({.window = window});
  return layout;
}

/// A token as the cache holds it. One group's keys are not another's, and as with `longrope`, a
/// short sequence's are not a long one's.
inline TokenId key_of(TokenId token, int group, bool short_rope) {
  return token == kPoison ? token : token + 1'000'000 * (2 * group + short_rope);
}

inline uint64_t extend_digest(uint64_t digest, TokenId token) {
  return (digest ^ (digest >> 29)) * 0x9e3779b97f4a7c15U + token + 1;
}

/// A recurrent state depends on every token so far. It is never a token, unless it is spoilt.
inline TokenId next_state(TokenId state, TokenId key) {
  if (state == kPoison || key == kPoison) return kPoison;
  return 100'000'000 + static_cast<TokenId>(extend_digest(extend_digest(1, state), key) >> 35);
}

/// A stand-in for a model: the next token depends on all that it can see, and on the random draw.
inline TokenId next_token(uint64_t digest, uint64_t noise) {
  return static_cast<TokenId>(((digest >> 33) + noise / (UINT64_MAX / 3)) % 5);
}

/// The first token from `drawn` on, round the five, that the mask allows.
inline TokenId first_allowed(TokenId drawn, uint32_t mask) {
  for (int step = 0; step < 5; ++step) {
    if (mask >> (drawn + step) % 5 & 1) return (drawn + step) % 5;
  }
  return kNoToken;
}

/// No token twice running, and at most seven tokens.
class NoRepeats : public Grammar {
 public:
  static uint32_t mask_after(std::span<const TokenId> tokens) {
    if (tokens.size() == 7) return 0;
    return tokens.empty() ? 31 : 31 & ~(1U << tokens.back());
  }

  std::unique_ptr<Matcher> start(std::span<const TokenId>, bool) const override {
    return std::make_unique<Place>();
  }

 private:
  struct Place : Matcher {
    void fill_mask(std::span<uint32_t> words) override { words[0] = mask_after(tokens); }
    bool accept(TokenId token) override { return tokens.emplace_back(token) == token; }
    bool complete() const override { return true; }
    bool try_token(TokenId token) override {
      ++tried;
      return accept(token);
    }
    void end_trial() override { tokens.resize(tokens.size() - std::exchange(tried, 0)); }
    // A guess, which is as good for a draft.
    std::optional<TokenId> forced_token(std::span<const uint32_t> words) const override {
      const TokenId token = first_allowed(0, words[0]);
      return token == kNoToken ? std::nullopt : std::optional(token);
    }
    std::vector<TokenId> tokens;
    size_t tried = 0;
  };
};

/// What a choice must generate, worked out with no blocks and no scheduler.
inline std::vector<TokenId> answer_alone(const Task& task, int choice,
                                         const CacheLayout& cache = {}) {
  std::vector<TokenId> tokens = task.prompt;
  for (int count = 0; count < task.max_tokens; ++count) {
    const auto length = static_cast<int>(tokens.size());
    uint64_t digest = 0;
    for (const TokenId token : task.encoder_input) digest = extend_digest(digest, token);
    for (int group = 0; group < cache.decoder_groups(); ++group) {
      for (int key = window_start(length - 1, cache.groups[group].window); key < length; ++key) {
        digest = extend_digest(digest, key_of(tokens[key], group, length <= task.short_context));
      }
    }
    if (cache.state_blocks > 0) {
      TokenId state = 0;
      for (const TokenId token : tokens)
        state = next_state(state, key_of(token, 0, length <= task.short_context));
      digest = extend_digest(digest, state);
    }
    const uint32_t mask = task.grammar ? NoRepeats::mask_after(std::span(tokens).last(count)) : 31;
    if (mask == 0) break;
    tokens.push_back(
        first_allowed(next_token(digest, draw_noise(task.seed, choice, length)), mask));
    if (std::ranges::count(task.end_tokens, tokens.back()) > 0) break;
  }
  return {tokens.begin() + task.prompt_length(), tokens.end()};
}

/// The drafts that would all be accepted.
inline std::vector<TokenId> drafts_alone(const DraftRequest& request, const CacheLayout& cache) {
  const Sequence& sequence = *request.sequence;
  const std::vector<TokenId> answer = answer_alone(*sequence.task, sequence.choice, cache);
  const auto left =
      std::span(answer).subspan(std::min<size_t>(sequence.generated(), answer.size()));
  return {left.begin(), left.begin() + std::min<int>(request.wanted, left.size())};
}

/// Runs a scheduler's plans on a pool of tokens, so that any wrong block changes an answer. A plan
/// runs only when it is waited for, as on a device.
class Simulation {
 public:
  Simulation(const SchedulerConfig& config, size_t depth)
      : scheduler(with_masks(config)),
        config_(config),
        depth_(depth),
        groups_(config.cache.decoder_groups()),
        pool_(config.cache.pool_blocks(config.num_blocks),
              std::vector<TokenId>(config.cache.block_size, -7)) {}

  /// Plans ahead as far as it may, and commits one step. Returns that step's plan, which is empty
  /// if all wait for masks.
  StepPlan step() {
    while (queue_.size() < depth_) {
      const StepPlan* plan = scheduler.plan();
      if (!plan) break;
      queue_.push_back(*plan);
    }
    if (queue_.empty() && !late_masks.empty()) {
      compute_mask();
      return StepPlan(config_.cache);
    }
    require(!queue_.empty(), "there is work, but nothing is planned");
    StepPlan plan = std::move(queue_.front());
    queue_.pop_front();
    const std::vector<ScoredToken> chosen = run(plan);
    for (const Progress& progress : scheduler.commit({.chosen = chosen})) {
      const std::pair key(progress.request, progress.choice);
      require(!finished.contains(key), "a finished choice made progress");
      if (progress.finish_reason == FinishReason::error) {
        require(poisoned.contains(key.first), "a sound choice failed");
        failed.insert(key.first);
      }
      if (progress.token) answers[key].push_back(*progress.token);
      for (const auto& each : progress.prompt_logprobs)
        scored[key.first].push_back(each.chosen.token);
      if (progress.finish_reason != FinishReason::none) finished.insert(key);
      cached_tokens[key.first] = progress.cached_tokens;
    }
    if (scheduler.owes_samples()) queue_.back() = scheduler.settle_samples();
    for (DraftRequest& request : scheduler.draft_requests()) {
      check_request(plan, request);
      if (request.wanted > 0) propose(request);
    }
    scheduler.take_drafts();
    return plan;
  }

  size_t in_flight() const { return queue_.size(); }

  /// As an engine does between steps: checks the blocks that an export of the prompt would read,
  /// and then imports all of it, if there is room. Returns whether there was.
  bool export_and_import(const Task& task) {
    const size_t depth = std::exchange(depth_, 0);
    while (!queue_.empty()) step();
    depth_ = depth;
    const Prefix prefix{task.salt(task.is_long(task.prompt_length())), task.prompt};
    PrefixMover mover = scheduler.tables().mover();
    const auto make_moves = [&] {
      if (HostTier* tier = scheduler.tables().host_tier()) move(tier->take_moves());
    };
    const std::vector<PrefixBlock> found = mover.locate(prefix);
    make_moves();
    for (const PrefixBlock& place : found) {
      const std::vector<TokenId>& held = pool_.at(place.block);
      require(held == block_alone(task, place) || std::ranges::count(held, kPoison) > 0,
              "an export reads another prefix's block");
    }
    const auto fresh = mover.insert(prefix);
    make_moves();
    if (!fresh) return false;
    for (const PrefixBlock& place : *fresh) pool_.at(place.block) = block_alone(task, place);
    const int size = config_.cache.block_size;
    require(std::ssize(mover.locate(prefix)) == mover.size_of(task.prompt_length() / size),
            "an import is no hit");
    return true;
  }

  void compute_mask() {
    late_masks.front()->compute();
    late_masks.pop_front();
  }

  void finish_all() {
    for (int steps = 0; scheduler.has_work(); ++steps) {
      require(steps < 100'000, "the requests never finish");
      step();
    }
  }

  std::function<void(DraftRequest&)> propose;
  bool slow_masks = false;  ///< They then wait for `compute_mask`.
  std::deque<std::shared_ptr<TokenMask>> late_masks;
  Scheduler scheduler;
  std::map<std::pair<RequestId, int>, std::vector<TokenId>> answers;
  std::set<std::pair<RequestId, int>> finished;
  std::map<RequestId, std::vector<TokenId>> scored;
  std::map<RequestId, int> cached_tokens;
  std::set<RequestId> poisoned;  ///< Only these may fail.
  std::set<RequestId> failed;

 private:
  SchedulerConfig with_masks(SchedulerConfig config) {
    config.run_mask = [this](const std::shared_ptr<TokenMask>& mask) {
      slow_masks ? late_masks.push_back(mask) : mask->compute();
    };
    return config;
  }

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw std::logic_error(otherwise);
  }

  /// Does what a proposer may do to the cache: it reads its rows, and writes ahead of them.
  void check_request(const StepPlan& plan, const DraftRequest& request) {
    const Sequence& sequence = *request.sequence;
    const int size = config_.cache.block_size;
    const auto last = static_cast<int>(sequence.tokens.size()) - 1;
    for (int row = 0; row < request.count; ++row) {
      require(plan.tokens.at(request.first_row + row) == sequence.tokens.at(request.position + row),
              "a proposer is told of a row that is not the sequence's");
    }
    for (int group = 0; group < groups_; ++group) {
      const BlockTable& table = sequence.tables.at(group);
      for (int key = window_start(request.position, window_of(group));
           key < request.position + request.count; ++key) {
        require(table.at(key / size) != kNoBlock, "a proposer lacks a block that its rows see");
      }
      for (int key = last; request.wanted > 0 && key <= last + request.wanted; ++key)
        pool_.at(table.at(key / size))[key % size] = -9;
    }
  }

  TokenId& slot(const StepPlan& plan, const SequenceSpan& sequence, int position) {
    const int size = config_.cache.block_size;
    return pool_.at(plan.block_tables.at(sequence.table_offset + position / size))[position % size];
  }

  std::vector<TokenId> block_alone(const Task& task, const PrefixBlock& place) const {
    const int size = config_.cache.block_size;
    const bool is_short = task.prompt_length() <= task.short_context;
    std::vector<TokenId> block;
    TokenId state = 0;
    for (const TokenId token : std::span(task.prompt).first((place.index + 1) * size)) {
      state = next_state(state, key_of(token, 0, is_short));
      block.push_back(key_of(token, place.group, is_short));
    }
    if (place.group >= groups_) block.assign(size, state + place.group - groups_);
    return {block.end() - size, block.end()};
  }

  void move(std::span<const BlockMove> moves) {
    host_.resize(config_.host_blocks);
    for (const auto& [block, slot, to] : moves) {
      to == BlockMove::To::host ? host_.at(slot) = pool_.at(block)
                                : pool_.at(block) = host_.at(slot);
    }
  }

  void write(const StepPlan& plan) {
    move(plan.moves);
    std::set<BlockId> sources;
    for (const BlockCopy& copy : plan.copies) sources.insert(copy.from);
    for (const BlockCopy& copy : plan.copies) {
      require(!sources.contains(copy.to), "a block is both read and written by the copies");
      pool_.at(copy.to) = pool_.at(copy.from);
    }
    std::set<const TokenId*> written;
    const auto store = [&](const SequenceSpan& sequence, const std::vector<int32_t>& tokens,
                           int group, bool short_rope) {
      for (int i = 0; i < sequence.query_len; ++i) {
        const TokenId token = tokens.at(sequence.first_row + i);
        TokenId& place = slot(plan, sequence, sequence.key_len - sequence.query_len + i);
        require(written.insert(&place).second, "two sequences write to one slot");
        place = key_of(token >= 0 ? token : previous_.at(-1 - token).token, group, short_rope);
      }
    };
    for (const SequenceSpan& sequence : plan.encoder_sequences)
      store(sequence, plan.encoder_tokens, 0, false);
    for (int group = 0; group < groups_; ++group) {
      for (int index = 0; index < std::ssize(plan.sequences[0]); ++index) {
        store(plan.sequences[group].at(index), plan.tokens, group,
              std::ranges::count(plan.short_rope, index) > 0);
      }
    }
  }

  /// A state fills its blocks, with its value plus each block's place in the table.
  TokenId read_state(const StepPlan& plan, int table) {
    if (table < 0) return 0;
    std::set<TokenId> values;
    for (int index = 0; index < config_.cache.state_blocks; ++index) {
      for (const TokenId value : pool_.at(plan.block_tables.at(table + index)))
        values.insert(value - index);
    }
    if (values.contains(kPoison)) return kPoison;
    require(values.size() == 1, "a state is made of the blocks of several");
    return *values.begin();
  }

  void write_state(const StepPlan& plan, int table, TokenId state) {
    for (int index = 0; index < config_.cache.state_blocks; ++index)
      std::ranges::fill(pool_.at(plan.block_tables.at(table + index)), state + index);
  }

  void check_state_tables(const StepPlan& plan) const {
    if (plan.states.empty()) return;
    const std::multiset<BlockId> named(plan.block_tables.begin(), plan.block_tables.end());
    for (const StateSpan& span : plan.states) {
      for (int index = 0; index < config_.cache.state_blocks; ++index) {
        // Zeros also pad the tables of windows.
        const BlockId block = plan.block_tables.at(span.to + index);
        require(block == 0 || named.count(block) == 1, "a state is written while another uses it");
      }
    }
  }

  /// Returns whether the chunk is spoilt.
  bool spread_poison(const StepPlan& plan, size_t index, bool spoilt) {
    const int end = plan.sequences[0][index].key_len;
    const int first = end - plan.sequences[0][index].query_len;
    for (int group = 0; group < groups_; ++group) {
      for (int key = window_start(first, window_of(group)); key < end; ++key) {
        spoilt |= slot(plan, plan.sequences[group][index], key) == kPoison;
      }
    }
    for (int group = 0; spoilt && group < groups_; ++group) {
      for (int key = first; key < end; ++key)
        slot(plan, plan.sequences[group][index], key) = kPoison;
    }
    return spoilt;
  }

  int window_of(int group) const { return config_.cache.groups[group].window; }

  uint64_t digest_at(const StepPlan& plan, size_t index, int position) {
    uint64_t digest = 0;
    if (config_.cache.groups.back().cross) {
      const SequenceSpan& cross = plan.sequences.back().at(index);
      for (int key = 0; key < cross.key_len; ++key)
        digest = extend_digest(digest, slot(plan, cross, key));
    }
    for (int group = 0; group < groups_; ++group) {
      for (int key = window_start(position, window_of(group)); key <= position; ++key) {
        digest = extend_digest(digest, slot(plan, plan.sequences[group][index], key));
      }
    }
    return digest;
  }

  std::vector<ScoredToken> run(const StepPlan& plan) {
    require(!plan.samples_later, "a step's samples were never settled");
    require(std::ssize(plan.tokens) <= config_.max_tokens, "a step is over the token budget");
    require(std::ssize(plan.sequences[0]) <= config_.max_sequences,
            "a step has too many sequences");
    require(
        plan.encoder_sequences.size() < 2 || std::ssize(plan.encoder_tokens) <= config_.max_tokens,
        "several encoder inputs are over the token budget");
    require(plan.copies.size() <= groups_ * plan.sequences[0].size(),
            "a step copies more blocks than it writes");
    for (const BlockId block : plan.block_tables)
      require(block >= 0 && block < std::ssize(pool_), "a table names no block");
    check_state_tables(plan);
    write(plan);
    std::vector<std::optional<uint64_t>> digests(plan.tokens.size());
    for (size_t index = 0; index < plan.sequences[0].size(); ++index) {
      const SequenceSpan& sequence = plan.sequences[0][index];
      const bool recurs = config_.cache.state_blocks > 0;
      TokenId state = recurs ? read_state(plan, plan.states.at(index).from) : 0;
      const bool spoilt = spread_poison(plan, index, state == kPoison);
      TokenId kept = kPoison;
      for (int i = 0; !spoilt && i < sequence.query_len; ++i) {
        const int position = sequence.key_len - sequence.query_len + i;
        const uint64_t digest = digest_at(plan, index, position);
        state = next_state(state, slot(plan, sequence, position));
        digests[sequence.first_row + i] = recurs ? extend_digest(digest, state) : digest;
        if (recurs && i < sequence.query_len - plan.states[index].drafts) kept = state;
      }
      if (recurs) write_state(plan, plan.states[index].to, kept);
    }
    previous_.clear();
    for (size_t i = 0; i < plan.samples.size(); ++i) {
      const SampleRow& row = plan.samples[i];
      const std::optional<uint64_t>& digest = digests.at(plan.logit_rows[i]);
      if (!digest) {
        previous_.push_back({.token = kNoToken});
        continue;
      }
      const TokenId drawn = first_allowed(next_token(*digest, row.noise),
                                          row.first_mask < 0 ? 31 : plan.masks.at(row.first_mask));
      previous_.push_back({.token = row.forced_token >= 0 ? row.forced_token : drawn});
    }
    return previous_;
  }

  SchedulerConfig config_;
  size_t depth_;
  int groups_;
  std::vector<std::vector<TokenId>> pool_;
  std::vector<std::vector<TokenId>> host_;
  std::deque<StepPlan> queue_;
  std::vector<ScoredToken> previous_;
};

}  // namespace lockstep
