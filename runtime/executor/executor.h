#pragma once

#include <lockstep/model_info.h>
#include <lockstep/options.h>

#include <memory>
#include <optional>

#include "runtime/executor/rank_group.h"
#include "runtime/models/generation_config.h"

namespace lockstep {

/// What only rank 0 reads from the model's folder.
struct Language {
  std::shared_ptr<const Tokenizer> tokenizer;
  GenerationConfig generation;
  uint64_t hash = 0;
};

/// A model loaded on all of its ranks, which runs the plans that rank 0 gives to `group`. Whoever
/// makes the plans owns the blocks: the scheduler in an `Engine`, or the host through a `Runner`.
class Executor {
 public:
  explicit Executor(const EngineOptions& options);
  ~Executor();

  bool leads() const { return ranks_.own().control->rank() == 0; }
  void require_leader() const;
  /// Runs `work` on rank 0. If it throws, every process throws the same error. Whatever rank 0
  /// alone may fail at while the others are still starting belongs in here.
  void finish_loading(const EngineOptions& options, const std::function<void()>& work);
  void follow();
  /// Lets the other ranks go, and ends the watch over them. `group` is gone afterwards.
  void dismiss();

  const ModelInfo& info() const { return info_; }
  const Language& language() const { return language_; }
  Ranks& ranks() { return ranks_; }
  Rank& rank() { return *rank_; }
  RankGroup& group() { return *group_; }

 private:
  ModelInfo describe(const EngineOptions& options);

  Language language_;
  Ranks ranks_;
  std::unique_ptr<Rank> rank_;
  std::optional<RankGroup> group_;
  ModelInfo info_;
};

}  // namespace lockstep
