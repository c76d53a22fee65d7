#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvcache/prefix_index.h"
#include "runtime/scheduling/drafter.h"
#include "runtime/scheduling/sampler_state.h"
#include "runtime/scheduling/task.h"

namespace lockstep {

/// One choice of a request, as the scheduler sees it. It has no phase: it is some tokens behind.
struct Sequence {
  /// What is known of its blocks. One token's NaN also spoils the positions before it in its chunk,
  /// since attention gives it a weight of 0, and that shows only once logits are computed.
  enum class Trust {
    computed,  ///< It has computed them all itself.
    borrowed,  ///< Some came from the prefix cache, where another prompt may have spoilt them.
    proven,    ///< A token has been chosen from them.
  };

  /// The blocks of its recurrent state, as of position `planned`.
  struct State {
    BlockTable table;
    BlockTable source;  ///< If it has any, the state is still here, and goes to `table` next.
    /// The snapshot of a prefix that running sequences share, or until `branch` the room for one.
    /// They would otherwise crowd it out.
    BlockTable pinned;
    bool shared = false;      ///< Others, or the prefix cache, may hold `table` too.
    int start = 0;            ///< Where it was admitted.
    int branch = 0;           ///< Where its prompt parts from one that was computed before.
    int answer_snapshot = 0;  ///< The position of its latest.
  };

  Sequence(std::shared_ptr<const Task> request, int index, std::span<const TokenId> generated = {})
      : task(std::move(request)),
        choice(index),
        tokens(task->prompt),
        sampler(*task, index),
        scores(task->sampling.prompt_logprobs &&
               (task->resume.empty() ? index == 0 : generated.empty())) {
    for (const TokenId token : generated) add_generated(token);
    long_rope = task->is_long(length());
  }

  void add_generated(TokenId token) {
    tokens.push_back(token);
    sampler.add_generated(token);
  }
  /// With the token that a step in flight is sampling.
  int length() const { return static_cast<int>(tokens.size()) + unsampled; }
  int generated() const { return static_cast<int>(tokens.size()) - task->prompt_length(); }
  /// The last token of an answer is never computed, since nothing follows it.
  int behind() const {
    const bool complete = task->max_tokens > 0 && generated() + unsampled == task->max_tokens;
    return complete ? 0 : length() - planned;
  }
  /// Whether some prompt token still lacks the log-probability that was asked for.
  bool scoring() const { return scores && scored < task->prompt_length() - 1; }
  /// Whether its keys were turned for a short sequence, which it no longer is.
  bool outgrown() const { return !long_rope && task->is_long(length()); }
  /// What its next step may verify after its tokens.
  std::span<const TokenId> drafts() const {
    if (!speculates) return {};
    return task->grammar ? sampler.allowed_drafts() : drafter.drafts();
  }
  const std::string& salt() const { return task->salt(long_rope); }

  std::shared_ptr<const Task> task;
  int choice;
  std::vector<TokenId> tokens;  ///< The prompt, and the committed output.
  SamplerState sampler;
  bool scores;  ///< Whether it is the one to compute the prompt's log-probabilities.
  /// `Task::routes` for each position that has been computed. The request's outputs share them.
  std::shared_ptr<std::vector<uint16_t>> routes;

  bool admitted = false;  ///< Whether it has its block tables.
  bool long_rope = false;
  std::vector<BlockTable> tables;  ///< One for each cache group.
  State state;
  int window_position = 0;  ///< Blocks that no query from here on sees are `kNoBlock` in them.
  bool encoded = false;  ///< Whether the encoder's are filled, once the steps in flight are done.
  int remembered_blocks = 0;  ///< How many of a table's blocks are in the prefix index.
  int planned = 0;            ///< Positions in the cache once the steps in flight are done.
  int scored = 0;             ///< Prompt positions whose logits have been planned.
  int cached_tokens = -1;     ///< Its prefix hit, once it has first been admitted.
  int restored_tokens = 0;    ///< How much of its latest hit was owed to host memory.
  int preemptions = 0;
  Trust trust = Trust::computed;
  bool borrows = true;  ///< Until borrowed blocks have failed it.
  Drafter drafter;
  bool speculates = true;  ///< Until a step with drafts has failed it.

  // What `RequestQueue` orders it by. These change only while it is out of the queue.
  bool paused = false;
  int work = 0;   ///< About how many tokens it has to compute before it can sample.
  int seat = -1;  ///< While it has one: how many of its group's were taken before.

  int scheduled = 0;         ///< Its tokens in the step that is being planned.
  int scheduled_drafts = 0;  ///< And the drafts after them.
  int steps_in_flight = 0;
  int unsampled = 0;           ///< How many of those steps sample a token for it.
  int latest_sample = 0;       ///< Its logit row in the latest of them.
  bool starting_over = false;  ///< Those steps are void, and after them it waits again.
  bool finished = false;
};

}  // namespace lockstep
