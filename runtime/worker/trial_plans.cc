#include "runtime/worker/trial_plans.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace lockstep {

StepPlan largest_plan(const Settings& settings, int logit_rows) {
  StepPlan plan(settings.cache);
  std::vector<BlockTable> tables(settings.cache.groups.size());
  const int count = settings.max_sequences;
  for (int index = count - 1; index >= 0; --index) {
    const int length =
        std::min(deal(settings.max_batched_tokens, 1, index, count).count, settings.max_model_len);
    auto next = static_cast<BlockId>(plan.block_tables.size());
    for (BlockTable& table : tables) {
      table.resize(ceil_div(length, settings.cache.block_size));
      for (BlockId& block : table) block = next++;
    }
    plan.add_chunk(
        {.tokens = std::vector<TokenId>(length), .tables = tables, .encoder_length = length});
  }
  plan.logit_rows.resize(std::min<size_t>(logit_rows, plan.tokens.size()));
  plan.samples.resize(plan.logit_rows.size());
  return plan;
}

StepPlan smallest_plan(const Settings& settings) {
  StepPlan plan(settings.cache);
  plan.add_chunk({.tokens = std::vector<TokenId>(1),
                  .tables = std::vector(plan.sequences.size(), BlockTable(1)),
                  .encoder_length = 1});
  return plan;
}

}  // namespace lockstep
