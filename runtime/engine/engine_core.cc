#include "runtime/engine/engine_core.h"

#include <algorithm>
#include <new>

namespace lockstep {
namespace {

constexpr const char* kNoneChosen =
    "no token could be chosen: the model's logits were NaN or infinite, or every token was "
    "forbidden, as by a constraint that the vocabulary cannot spell or a grammar too ambiguous to "
    "follow; check the weights, or try --dtype bfloat16 or float32";
constexpr const char* kStale =
    "the weights were updated before this request started, and it asks for the earlier "
    "fingerprint; send it again without one";
constexpr const char* kNoMemory =
    "the host ran out of memory for this request; try again, or lower n, max_tokens or logprobs";

/// Runs the host's code, and gives what it threw.
template <typename Call>
std::optional<std::string> failure_of(const Call& call) {
  try {
    call();
    return std::nullopt;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

/// As `bench` counts it, every layer sees every position.
WorkFigures estimate_work(const StepPlan& plan, const Roofline& work) {
  double keys = 0;
  double pairs = 0;  // Of a query and a key.
  for (const SequenceSpan& sequence : plan.sequences.front()) {
    keys += sequence.key_len;
    pairs += sequence.query_len * (sequence.key_len - (sequence.query_len - 1) / 2.0);
  }
  const auto tokens = static_cast<double>(plan.tokens.size());
  const auto rows = static_cast<double>(plan.logit_rows.size());
  return {.flops = tokens * work.layer_flops_per_token + rows * work.logit_flops_per_row +
                   pairs * work.attention_flops_per_key,
          .read_bytes = work.weight_bytes_per_step + keys * work.cache_bytes_per_key,
          .written_bytes = tokens * work.cache_bytes_per_key};
}

}  // namespace

EngineCore::EngineCore(const SchedulerConfig& config, Parts parts)
    : parts_(std::move(parts)),
      block_ages_(config.cache.pool_blocks(config.num_blocks), parts_.metrics),
      scheduler_(with_parts(config)) {
  scheduler_.watch_blocks(std::bind_front(&BlockAges::note, &block_ages_));
  if (parts_.on_cache_events) scheduler_.report_to(&cache_events_);
}

SchedulerConfig EngineCore::with_parts(SchedulerConfig config) {
  config.run_mask = [this](const std::shared_ptr<TokenMask>& mask) { masks_.run(mask); };
  if (parts_.proposer) config.draft_costs.round = parts_.proposer->cost();
  return config;
}

void EngineCore::add(Submission&& submission) {
  const RequestId request = submission.task->id;
  held_tokens_ += submission.task->input_length();
  held_.try_emplace(request, Held{std::move(submission)});
  if (!refusal_.empty()) end(request, FinishReason::error, refusal_);
  if (gate_ == Gate::open) release(request);
}

void EngineCore::release(RequestId request) {
  auto found = held_.extract(request);
  if (!found) return;
  Held& held = found.mapped();
  held_tokens_ -= held.submission.task->input_length();
  const std::string& wanted = held.submission.fingerprint;
  const bool stale = !wanted.empty() && wanted != parts_.fingerprint();
  start(std::move(held.submission));
  if (held.paused) set_paused(request, true);
  if (stale) end(request, FinishReason::error, kStale);
}

void EngineCore::set_gate(Gate gate) {
  if (gate == Gate::finishing) resume_all();
  gate_ = gate;
  while (gate == Gate::open && !held_.empty()) release(held_.begin()->first);
}

void EngineCore::refuse_all(const std::string& error) {
  refusal_ = error;
  if (!error.empty()) end_all(FinishReason::error, error);
}

void EngineCore::clear_cache(bool running) {
  {
    const std::scoped_lock lock(cache_mutex_);
    if (running) scheduler_.preempt_all();
    scheduler_.reset_prefix_cache();
  }
  deliver();
}

void EngineCore::start(Submission&& submission) {
  const std::shared_ptr<const Task> task = submission.task;
  const size_t first = outputs_.size();
  requests_.try_emplace(task->id, std::move(submission), parts_.tokenizer, parts_.metrics,
                        outputs_);
  try {
    scheduler_.add(task);
  } catch (const std::bad_alloc&) {
    return end(task->id, FinishReason::error, kNoMemory);
  }
  for (const Output& ended : std::span(outputs_).subspan(first)) {
    scheduler_.finish(task->id, ended.choice);
  }
}

void EngineCore::set_paused(RequestId request, bool paused) {
  if (const auto found = held_.find(request); found != held_.end()) found->second.paused = paused;
  if (gate_ != Gate::finishing) scheduler_.set_paused(request, paused);
}

void EngineCore::resume_all() {
  for (auto& [request, held] : held_) held.paused = false;
  for (const auto& [request, state] : requests_) set_paused(request, false);
}

void EngineCore::step(std::unique_lock<std::mutex>& held) {
  if (gate_ == Gate::shut) return finish_steps(held);
  if (!parts_.executor.busy()) masks_.await_quick(latest_step_ / 2);
  const Clock::time_point start = Clock::now();
  while (parts_.executor.has_room()) {
    const StepPlan* next = plan();
    for (const RequestId id : scheduler_.started()) requests_.at(id).note_start(Clock::now());
    if (!next) break;
    note_start(*next);
    unlocked(held, [&] { parts_.executor.submit(*next); });
  }
  if (parts_.executor.busy()) {
    finish_step(held, start);
  } else if (outputs_.empty()) {
    masks_.await_any();
  }
  deliver();
}

void EngineCore::finish_steps(std::unique_lock<std::mutex>& held) {
  while (parts_.executor.busy()) finish_step(held, Clock::now());
  deliver();
}

void EngineCore::finish_step(std::unique_lock<std::mutex>& held, Clock::time_point start) {
  const StepResult result = unlocked(held, [&] { return parts_.executor.wait(); });
  parts_.executor.check();  // A step that hung may end after the host has gone.
  latest_step_ = Clock::now() - start;
  commit(result);
  if (scheduler_.owes_samples()) settle_samples(held);
  if (parts_.proposer) propose(held);
}

// The ranks are at that step's layers meanwhile. It comes before the host's code, which may take
// longer than they may wait.
void EngineCore::settle_samples(std::unique_lock<std::mutex>& held) {
  masks_.await_quick(latest_step_ / 2);
  const StepPlan& settled = scheduler_.settle_samples();
  unlocked(held, [&] { parts_.executor.submit_samples(settled); });
}

void EngineCore::propose(std::unique_lock<std::mutex>& held) {
  // Tokens do not wait for the next drafts. A last output does, so that its blocks are free by
  // then.
  const auto ends = [](const Output& output) { return output.finish_reason != FinishReason::none; };
  if (std::ranges::none_of(outputs_, ends)) deliver();
  const std::span<DraftRequest> requests = scheduler_.draft_requests();
  if (requests.empty()) return;
  unlocked(held, [&] { parts_.proposer->propose(requests); });
  parts_.executor.check();
  const std::scoped_lock lock(cache_mutex_);
  scheduler_.take_drafts();
}

const StepPlan* EngineCore::plan() {
  const std::scoped_lock lock(cache_mutex_);
  return scheduler_.plan();
}

int EngineCore::cached_tokens(const Task& lookup) const {
  const std::scoped_lock lock(cache_mutex_);
  return scheduler_.cached_tokens(lookup);
}

void EngineCore::note_start(const StepPlan& plan) {
  publish_figures();
  parts_.metrics.record_work(estimate_work(plan, parts_.work));
  tokens_in_flight_.push_back(static_cast<int>(plan.tokens.size() + plan.encoder_tokens.size()));
}

void EngineCore::commit(const StepResult& result) {
  parts_.metrics.record_step(tokens_in_flight_.front(), parts_.executor.figures());
  if (const ExpertFigures* experts = parts_.executor.expert_figures())
    parts_.metrics.record_experts(*experts);
  tokens_in_flight_.pop_front();
  const Clock::time_point now = Clock::now();
  std::vector<std::pair<RequestId, const char*>> failed;
  std::unique_lock lock(cache_mutex_);
  for (Progress& progress : scheduler_.commit(result)) {
    if (progress.finish_reason == FinishReason::error) {
      if (!progress.out_of_memory) parts_.metrics.record_corruption();
      failed.emplace_back(progress.request, progress.out_of_memory ? kNoMemory : kNoneChosen);
      continue;
    }
    if (!failed.empty() && failed.back().first == progress.request) continue;
    try {
      std::optional<Output> output = requests_.at(progress.request).advance(progress, now);
      if (!output) continue;
      if (output->stop_string) scheduler_.finish(output->request, output->choice);
      outputs_.push_back(std::move(*output));
    } catch (const std::bad_alloc&) {
      failed.emplace_back(progress.request, kNoMemory);
    }
  }
  lock.unlock();
  for (const auto& [request, error] : failed) end(request, FinishReason::error, error);
}

void EngineCore::end(RequestId request, FinishReason reason, const std::string& error) {
  release(request);
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  const std::scoped_lock lock(cache_mutex_);
  scheduler_.finish(request);
  found->second.end(reason, error, outputs_);
}

std::optional<Request> EngineCore::extract(RequestId request) {
  release(request);
  deliver();
  const auto found = requests_.find(request);
  if (found == requests_.end()) return std::nullopt;
  Request remainder = found->second.remainder();
  {
    const std::scoped_lock lock(cache_mutex_);
    scheduler_.finish(request);
  }
  requests_.erase(found);
  publish_figures();
  return remainder;
}

void EngineCore::end_all(FinishReason reason, const std::string& error) {
  while (!held_.empty()) release(held_.begin()->first);
  for (const auto& [request, state] : requests_) end(request, reason, error);
  deliver();
}

void EngineCore::publish_figures() const {
  SchedulerFigures figures = scheduler_.figures();
  figures.waiting += static_cast<int>(held_.size());
  figures.waiting_tokens += held_tokens_;
  parts_.metrics.record_scheduler(figures);
  parts_.on_figures(figures);
}

void EngineCore::deliver() {
  publish_figures();
  deliver_cache_events();
  // By index, since a callback that throws adds its request's last outputs.
  for (size_t index = 0; index < outputs_.size(); ++index) {  // NOLINT(modernize-loop-convert)
    deliver(std::move(outputs_[index]));
  }
  outputs_.clear();
}

void EngineCore::deliver(Output output) {
  const RequestId request = output.request;
  const bool last = output.last;
  const auto& callback = requests_.at(request).callback();
  if (!callback) {
    parts_.output_queue.put(std::move(output));
  } else if (const auto failure = failure_of([&] { callback(std::move(output)); })) {
    parts_.log.warn("request {} is cancelled, since its callback threw: {}", request, *failure);
    cancel(request);
    publish_figures();
  }
  if (last) requests_.erase(request);
}

void EngineCore::deliver_cache_events() {
  if (cache_events_.empty()) return;
  if (const auto failure = failure_of([&] { parts_.on_cache_events(cache_events_); })) {
    parts_.log.warn("on_cache_events threw, so it may have missed events: {}", *failure);
  }
  cache_events_.clear();
}

}  // namespace lockstep
