#include <lockstep/runner.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "core/fail.h"
#include "runtime/engine/request_checks.h"
#include "runtime/engine/text_rules.h"
#include "runtime/executor/tensor_parallel_executor.h"
#include "runtime/runner/host_input.h"
#include "runtime/scheduling/sampler_state.h"

namespace lockstep {
namespace {

/// A runner works only on its callers' threads, which asks less of MPI.
EngineOptions without_thread(EngineOptions options) {
  options.own_thread = false;
  return options;
}

template <typename Item>
std::vector<Unpadded> unpad(std::span<const Item> items, const char* kind, const ModelInfo& model) {
  std::vector<Unpadded> inputs;
  inputs.reserve(items.size());
  for (const Item& item : items) {
    inputs.emplace_back(item.input, fmt::format("{} {}", kind, inputs.size()), model);
  }
  return inputs;
}

void check_step(std::span<const Chunk> chunks, std::span<const Unpadded> inputs,
                const ModelInfo& model) {
  SlotLedger ledger(model);
  int64_t positions = 0;
  int sequences = 0;
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Chunk& chunk = chunks[index];
    const Unpadded& input = inputs[index];
    std::vector<int> places(chunk.logits_at.size());
    std::ranges::transform(chunk.logits_at, places.begin(),
                           [&](int at) { return input.place_of(at); });
    std::ranges::sort(places);
    if (std::ranges::adjacent_find(places) != places.end()) {
      reject_field("logits_at", "{} wants the logits of one position twice; name each once",
                   input.name());
    }
    if (input.count() == 0) continue;
    positions += input.count();
    ++sequences;
    ledger.add_sequence(input, chunk.position, chunk.blocks);
    if (model.encoder_decoder) {
      ledger.add_cross(input, chunk.encoder_length, chunk.cross_blocks, false);
    } else if (!chunk.cross_blocks.empty()) {
      reject_field("cross_blocks",
                   "{} has cross_blocks, but the model has no encoder; leave them out",
                   input.name());
    }
  }
  if (positions > model.max_num_batched_tokens || sequences > model.max_num_seqs) {
    reject_field("chunks",
                 "the step has {} positions in {} chunks, but max_num_batched_tokens is {} and "
                 "max_num_seqs is {}; split it, or raise the limit",
                 positions, sequences, model.max_num_batched_tokens, model.max_num_seqs);
  }
  ledger.check();
}

}  // namespace

class Runner::Impl {
 public:
  explicit Impl(const EngineOptions& options)
      : executor(without_thread(options), CacheGroups::one),
        model(executor.info()),
        ropes(model),
        plan(executor.worker().settings().cache) {}

  /// Waits for other threads' calls, and leaves `plan` empty.
  std::unique_lock<std::mutex> begin() {
    executor.require_leader();
    std::unique_lock lock(mutex_);
    if (!failure_.empty())
      throw Error(ErrorCode::unavailable, "the runner has stopped: " + failure_);
    plan.clear();
    return lock;
  }

  /// Runs `plan`, if it has anything in it.
  StepResult execute() {
    if (plan.tokens.empty() && plan.encoder_tokens.empty() && plan.copies.empty()) return {};
    try {
      executor.submit(plan);
      return executor.wait();
    } catch (const std::exception& error) {
      failure_ = executor.worker().abort(error);
      fail("{}", failure_);
    }
  }

  /// Runs what is in `plan`, and starts another.
  void flush() {
    execute();
    plan.clear();
  }

  /// Returns each chunk's first row. Those of one token go first, as the kernels expect.
  std::vector<int> add_chunks(std::span<const Chunk> chunks, std::span<const Unpadded> inputs) {
    std::vector<int> rows(chunks.size());
    for (const bool single : {true, false}) {
      for (size_t index = 0; index < chunks.size(); ++index) {
        const Chunk& chunk = chunks[index];
        const Unpadded& input = inputs[index];
        if (input.count() == 0 || (input.count() == 1) != single) continue;
        rows[index] = plan.add_chunk({.tokens = input.tokens(),
                                      .embeddings = input.embeddings(),
                                      .position = chunk.position,
                                      .tables = std::array{chunk.blocks, chunk.cross_blocks},
                                      .encoder_length = chunk.encoder_length,
                                      .short_rope = ropes.is_short(chunk, input)});
      }
    }
    return rows;
  }

  /// The same arguments that the scheduler would give the token at `position`.
  SampleRow sample_row(const Draw& draw, int position) {
    if (constrains(draw.sampling.structured_outputs)) {
      reject_field("structured_outputs",
                   "a Draw cannot follow a schema or pattern; mask the logits in the "
                   "host, or use an Engine");
    }
    check_tokens("prompt", draw.prompt, model);
    check_tokens("generated", draw.generated, model);
    Task task{.prompt = draw.prompt,
              .forced_first = executor.language().generation.forced_first,
              .sampling = draw.sampling,
              .vocab_size = model.vocab_size,
              .rules = &executor.language().generation.rules};
    settle_sampling(task.sampling, model);
    task.bad_words = encode_bad_words(task, executor.language().tokenizer.get());
    task.seed = *task.sampling.seed;
    task.processed_logprobs = model.processed_logprobs;
    SamplerState sampler(task, draw.choice);
    std::vector<TokenId> tokens = draw.prompt;
    for (const TokenId token : draw.generated) sampler.add_generated(tokens.emplace_back(token));
    return sampler.row(tokens, position, -1, plan);
  }

  TensorParallelExecutor executor;
  const ModelInfo& model;
  RopeLedger ropes;
  StepPlan plan;

 private:
  std::mutex mutex_;
  std::string failure_;
};

Runner::Runner(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Runner::~Runner() = default;

void Runner::follow() { impl_->executor.follow(); }

const ModelInfo& Runner::info() const { return impl_->model; }

std::shared_ptr<const Tokenizer> Runner::tokenizer() const {
  return impl_->executor.language().tokenizer;
}

std::vector<ChunkResult> Runner::run(std::span<const Chunk> chunks) {
  const auto lock = impl_->begin();
  const ModelInfo& model = impl_->model;
  StepPlan& plan = impl_->plan;
  const std::vector<Unpadded> inputs = unpad(chunks, "chunk", model);
  check_step(chunks, inputs, model);

  const std::vector<int> rows = impl_->add_chunks(chunks, inputs);
  std::vector<size_t> drawing;
  for (size_t index = 0; index < chunks.size(); ++index) {
    const Chunk& chunk = chunks[index];
    if (!chunk.draw) continue;
    const int last = inputs[index].place_of(-1);
    plan.add_sample(rows[index] + last, impl_->sample_row(*chunk.draw, chunk.position + last + 1));
    drawing.push_back(index);
  }
  std::vector<ChunkResult> results(chunks.size());
  for (size_t index = 0; index < chunks.size(); ++index) {
    results[index].logits.resize(chunks[index].logits_at.size() * model.vocab_size);
    float* target = results[index].logits.data();
    for (const int at : chunks[index].logits_at) {
      plan.add_logits(rows[index] + inputs[index].place_of(at), target);
      target += model.vocab_size;
    }
  }

  impl_->ropes.add_step(chunks, inputs);
  const StepResult step = impl_->execute();
  for (int sample = 0; sample < std::ssize(drawing); ++sample) {
    if (step.chosen[sample].token == kNoToken) continue;
    ChunkResult& result = results[drawing[sample]];
    result.token = step.chosen[sample].token;
    const SampleRow& row = plan.samples[sample];
    if (row.top_count >= 0) result.logprobs = step.logprobs(sample, row.first_top, row.top_count);
  }
  return results;
}

void Runner::encode(std::span<const EncoderInput> inputs) {
  const auto lock = impl_->begin();
  const ModelInfo& model = impl_->model;
  if (!model.encoder_decoder) reject("the model has no encoder; pass its prompts to run");
  const std::vector<Unpadded> unpadded = unpad(inputs, "input", model);
  SlotLedger ledger(model);
  for (size_t index = 0; index < inputs.size(); ++index) {
    ledger.add_cross(unpadded[index], unpadded[index].count(), inputs[index].cross_blocks, true);
  }
  ledger.check();

  StepPlan& plan = impl_->plan;
  const int most_tokens = impl_->executor.worker().settings().max_encoder_tokens;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (std::ssize(plan.encoder_sequences) == model.max_num_seqs ||
        std::ssize(plan.encoder_tokens) + unpadded[index].count() > most_tokens) {
      impl_->flush();
    }
    plan.add_encoder(unpadded[index].tokens(), unpadded[index].embeddings(),
                     inputs[index].cross_blocks);
  }
  impl_->flush();
}

void Runner::copy_blocks(std::span<const BlockPair> copies) {
  const auto lock = impl_->begin();
  check_copies(copies, impl_->model);
  for (const BlockPair& copy : copies) {
    if (std::ssize(impl_->plan.copies) == impl_->model.max_num_seqs) impl_->flush();
    impl_->ropes.add_copy(copy);
    impl_->plan.copies.push_back({.from = copy.from, .to = copy.to});
  }
  impl_->flush();
}

}  // namespace lockstep
