// Shows a test what no output does: the log-probabilities from which each draft was drawn.
//
// It reads {"options": {...}, "waves": [[request, ...], ...]} and runs the waves one after another.
// It prints one object, with the scheduler's figures and an entry for every draft.

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "runtime/executor/model_proposer.h"
#include "runtime/executor/tensor_parallel_executor.h"
#include "runtime/scheduling/scheduler.h"

namespace lockstep {
namespace {

using nlohmann::json;

EngineOptions options_of(const json& given) {
  return {.model = given.at("model"),
          .skip_tokenizer_init = true,
          .tensor_parallel_size = given.value("tp", 1),
          .device = given.value("device", "cpu"),
          .threads = 1,
          .dtype = given.value("dtype", "float32"),
          .kv_cache_dtype = given.value("dtype", "float32"),
          .num_blocks = given.at("num_blocks"),
          .max_model_len = 128,
          .max_num_seqs = 3,
          .max_num_batched_tokens = 64,  // Which leaves room to list three rows' logits.
          .pipeline_parallel_size = given.value("pp", 1),
          .speculative_config = given.at("speculative_config").dump()};
}

class Driver {
 public:
  explicit Driver(const EngineOptions& options)
      : executor_(options, CacheGroups::by_window),
        scheduler_({.num_blocks = options.num_blocks,
                    .cache = executor_.worker().settings().cache,
                    .max_sequences = options.max_num_seqs,
                    .max_tokens = 24,
                    .stages = options.pipeline_parallel_size,
                    .speculation = executor_.worker().settings().speculation}),
        ranks_(options.tensor_parallel_size) {}

  void run(const json& wave) {
    for (const json& request : wave) {
      Task task{.id = ++last_id_,
                .prompt = request.at("prompt"),
                .max_tokens = request.at("max_tokens"),
                .seed = last_id_,
                .vocab_size = executor_.info().vocab_size};
      task.sampling.temperature = request.at("temperature");
      task.sampling.n = request.value("n", 1);
      scheduler_.add(std::make_shared<const Task>(std::move(task)));
    }
    ModelProposer proposer(executor_.worker().spec(), executor_.worker().settings(), ranks_,
                           [this](const StepPlan& plan) { return draft_and_list(plan); });
    while (scheduler_.has_work()) step(proposer);
  }

  json report() const {
    const SchedulerFigures figures = scheduler_.figures();
    return {{"drafts", drafts_},
            {"fingerprint", executor_.info().fingerprint},
            {"prefix_hits", figures.prefix_hits},
            {"preemptions", figures.preemptions},
            {"accepted", figures.accepted_tokens}};
  }

 private:
  void step(Proposer& proposer) {
    for (const StepPlan* plan = nullptr; executor_.has_room() && (plan = scheduler_.plan());)
      executor_.submit(*plan);
    scheduler_.commit(executor_.wait());
    proposer.propose(scheduler_.draft_requests());
    for (const DraftRequest& request : scheduler_.draft_requests()) note(request);
    scheduler_.take_drafts();
  }

  StepResult draft_and_list(StepPlan plan) {
    const int vocabulary = executor_.info().vocab_size;
    for (SampleRow& row : plan.samples) {
      row.first_top = plan.top_count;
      plan.top_count += row.top_count = vocabulary;
    }
    const StepResult result = executor_.draft(plan);
    for (const SampleRow& row : plan.samples) {
      std::vector<float>& logprobs = by_noise_[row.noise];
      logprobs.resize(vocabulary);
      for (const ScoredToken& each : result.top.subspan(row.first_top, vocabulary))
        logprobs.at(each.token) = each.logprob;
    }
    return result;
  }

  void note(const DraftRequest& request) {
    const Sequence& sequence = *request.sequence;
    std::vector<TokenId> before;
    for (const TokenId token : request.drafts) {
      const auto position = static_cast<int>(sequence.tokens.size() + before.size());
      const uint64_t noise = draw_noise(sequence.task->seed, sequence.choice, position);
      drafts_.push_back({{"tokens", sequence.tokens},
                         {"earlier_drafts", before},
                         {"logprobs", by_noise_.at(noise)}});
      before.push_back(token);
    }
  }

  TensorParallelExecutor executor_;
  Scheduler scheduler_;
  int ranks_;
  RequestId last_id_ = 0;
  std::map<uint64_t, std::vector<float>> by_noise_;
  json drafts_ = json::array();
};

}  // namespace
}  // namespace lockstep

int main() {
  try {
    const auto input = nlohmann::json::parse(std::cin);
    lockstep::Driver driver(lockstep::options_of(input.at("options")));
    for (const auto& wave : input.at("waves")) driver.run(wave);
    std::cout << driver.report();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
