#include "launch/cli/bench_timing.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace lockstep::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// Watches one batch, on the engine's thread, so that waking another is not part of any time.
///
/// Prompts are read in chunks, so the first ones start to decode while others are still being read.
/// The request that starts last is therefore the clock: decoding is timed from its first token to
/// its last, and the others are kept going until then.
class Race {
 public:
  Race(Engine& engine, const Workload& workload)
      : engine_(engine), workload_(workload), counts_(workload.batch_size) {}

  void take(int index, const Output& output) {
    if (output.finish_reason == FinishReason::error) error_ = output.error;
    for (size_t i = 0; i < output.tokens.size() && !timed_; ++i) count_token(index);
    if (output.last) {
      if (++ended_ == workload_.batch_size) all_ended_.set_value();
    } else if (timed_ || !error_.empty()) {
      engine_.cancel(output.request);
    }
  }

  Timing wait() {
    result_.wait();
    if (!timed_) fail("{}", error_.empty() ? "the engine stopped before the batch ended" : error_);
    return timing_;
  }

  /// Whether decoding took some of the time that was counted as prefill.
  bool phases_overlapped() const { return overlapped_; }

 private:
  double lap() {
    const Clock::time_point now = Clock::now();
    return std::chrono::duration<double>(now - std::exchange(lap_start_, now)).count();
  }

  void count_token(int index) {
    const int count = ++counts_[index];
    if (last_starter_) {
      Phase& decode = timing_.decode;
      decode.logit_rows = ++decode.tokens;
      decode.keys_read = decode.keys_scored += workload_.input_len + count - 1;
    } else if (count > 1) {
      overlapped_ = true;
    } else if (++started_ == workload_.batch_size) {
      last_starter_ = index;
      const int64_t tokens = int64_t{workload_.batch_size} * workload_.input_len;
      timing_.prefill = {.seconds = lap(),
                         .tokens = tokens,
                         .logit_rows = workload_.batch_size,
                         .keys_scored = tokens * (workload_.input_len + 1) / 2,
                         .keys_read = tokens,
                         .steps = 1};
    }
    if (last_starter_ == index && count == workload_.output_len) {
      timing_.decode.seconds = lap();
      timing_.decode.steps = count - 1;
      timed_ = true;
    }
  }

  Engine& engine_;
  const Workload workload_;
  std::vector<int> counts_;
  int started_ = 0;
  int ended_ = 0;
  std::optional<int> last_starter_;
  bool overlapped_ = false;
  bool timed_ = false;
  std::string error_;
  Timing timing_;
  std::promise<void> all_ended_;
  std::future<void> result_ = all_ended_.get_future();
  Clock::time_point lap_start_ = Clock::now();
};

/// The slots that a request takes before its answer. An encoder's input has blocks of its own, and
/// the decoder a start token.
int64_t prompt_slots(const ModelInfo& model, int64_t input_len) {
  return model.encoder_decoder ? round_up(input_len, model.block_size) + 1 : input_len;
}

/// The pool has room apart for one sequence's recurrent state.
int64_t state_blocks(const ModelInfo& model, const Workload& workload) {
  return int64_t{model.state_blocks} * (workload.batch_size - 1);
}

/// The longest that each answer can grow without pushing another out of the cache.
int64_t fair_room(const ModelInfo& model, const Workload& workload) {
  return (model.num_blocks - state_blocks(model, workload)) / workload.batch_size *
             model.block_size -
         prompt_slots(model, workload.input_len);
}

std::shared_ptr<Race> start(Engine& engine, const Workload& workload, std::mt19937_64& random) {
  const ModelInfo& model = engine.info();
  const auto spare = static_cast<int>(
      std::min<int64_t>(fair_room(model, workload), engine.room_to_answer(workload.input_len)));
  std::vector<Request> requests(workload.batch_size);
  for (Request& request : requests) {
    request.prompt.resize(workload.input_len);
    for (TokenId& token : request.prompt) token = static_cast<TokenId>(random() % model.vocab_size);
    const bool may_wait = &request != &requests.back() && workload.output_len > 1;
    request.sampling = {
        .max_tokens = may_wait ? spare : workload.output_len, .temperature = 0, .ignore_eos = true};
  }
  const std::vector<LoraInfo> loras = engine.loras();
  auto race = std::make_shared<Race>(engine, workload);
  for (int i = 0; i < workload.batch_size; ++i) {
    if (!loras.empty()) requests[i].lora.name = loras[i % loras.size()].name;
    requests[i].on_output = [race, i](const Output& output) { race->take(i, output); };
  }
  engine.submit(std::move(requests));
  return race;
}

}  // namespace

void check_fits(const ModelInfo& model, const Workload& workload) {
  const int64_t input = workload.input_len;
  const int64_t output = workload.output_len;
  const int64_t length = model.encoder_decoder ? std::max(input, output + 1) : input + output;
  if (length > model.max_model_len) {
    reject("--input-len and --output-len come to {} tokens, but --max-model-len is {}", length,
           model.max_model_len);
  }
  if (workload.batch_size > model.max_num_seqs) {
    reject("--batch-size is {}, but --max-num-seqs lets only {} run at once", workload.batch_size,
           model.max_num_seqs);
  }
  if (output > fair_room(model, workload)) {
    reject(
        "the batch needs {} blocks at once, but the cache has {}; lower --batch-size, or raise "
        "--kv-cache-memory-bytes or --num-blocks",
        ceil_div(prompt_slots(model, input) + output, model.block_size) * workload.batch_size +
            state_blocks(model, workload),
        model.num_blocks);
  }
}

Timing time_workload(Engine& engine, const Workload& workload, std::mt19937_64& random) {
  const std::shared_ptr<Race> race = start(engine, workload, random);
  Timing timing = race->wait();
  if (race->phases_overlapped()) {
    const Workload prefill_only{workload.batch_size, workload.input_len, 1};
    timing.prefill = start(engine, prefill_only, random)->wait().prefill;
  }
  return timing;
}

}  // namespace lockstep::cli
