#include "runtime/worker/model_runner.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kvcache/host_pool.h"
#include "runtime/models/draft_spec.h"
#include "runtime/worker/lora_slots.h"
#include "runtime/worker/trial_plans.h"

namespace lockstep {
namespace {

/// It changes no logit, and costs the least.
constexpr SampleRow kPaddingRow{.forced_token = 0};

/// Added to the sizes that name a drafter's replays. No batch is as large.
constexpr int kDraftReplays = 1 << 20;

int away_from_zero(int size, int distance) { return size + (size < 0 ? -distance : distance); }

int first_draft_cache(const Needs& target) {
  return static_cast<int>(target.caches.size()) - target.draft_caches;
}

size_t table_bytes(size_t adjustments, size_t mask_words) {
  return StepBuffer::bytes_for<TokenAdjustment>(adjustments) +
         StepBuffer::bytes_for<uint32_t>(mask_words);
}

int32_t* as_tokens(const Buffer& buffer) { return reinterpret_cast<int32_t*>(buffer.get()); }

}  // namespace

ModelRunner::ModelRunner(RankContext rank, Communicator& host, const ModelSpec& spec,
                         const WeightSource& weights, const Settings& settings,
                         const LoraStore* loras, ModelRunner* target)
    : rank_(rank),
      decode_kernels_(dynamic_cast<DecodeKernels*>(&rank.backend)),
      host_(host),
      settings_(settings),
      vocab_size_(spec.vocab_size),
      hidden_size_(spec.hidden_size),
      feeds_mtp_head_(feeds_mtp_head(spec)),
      target_(target),
      model_(rank, spec,
             {host.rank(), host.size(), settings.weights,
              std::max(settings.max_batched_tokens, settings.max_encoder_tokens),
              rank.backend.traits().activation_type, rank.backend.traits().partial_type,
              spec.encoder ? std::nullopt : std::optional(settings.layers),
              target != nullptr ? first_draft_cache(target->model_.needs()) : 0,
              settings.records_routes},
             {weights, rank.backend, settings.weights},
             target != nullptr ? &target->model_ : nullptr),
      own_pool_(target != nullptr
                    ? nullptr
                    : std::make_unique<BlockPool>(rank.backend, settings.cache,
                                                  model_.needs().caches, settings.cache_type)),
      pool_(target != nullptr ? target->pool_ : *own_pool_),
      inputs_(rank.backend, settings),
      sample_rows_(rank.backend),
      sample_tables_(rank.backend),
      results_(rank.backend),
      embeddings_(rank.backend) {
  const size_t rows = settings.max_logit_rows();

  if (loras) loras_ = std::make_shared<LoraSlots>(rank.backend, *loras, settings);
  sampled_tokens_ = rank.backend.allocate(rows * sizeof(int32_t), Memory::device);
  previous_tokens_ = rank.backend.allocate(rows * sizeof(int32_t), Memory::device);
  for (Flight& flight : flights_) {
    flight.start = rank.backend.make_event();
    flight.end = rank.backend.make_event();
  }
  if (!model_.embeds() || !model_.predicts())
    handover_ = std::make_unique<Handover>(rank, model_, settings.max_batched_tokens);
  if (spec.mtp) hidden_rows_.reserve(StepBuffer::bytes_for<int32_t>(settings.max_batched_tokens));
  if (spec.draft && model_.predicts()) make_drafter(*spec.draft, weights);
  if (host.rank() != 0) return;
  if (target == nullptr && !model_.needs().experts.empty())
    experts_.emplace(rank.backend, model_, host.size());
  if (model_.routes()) routes_.emplace(rank.backend, *model_.routes(), settings.max_batched_tokens);
  sample_rows_.reserve(StepBuffer::bytes_for<SampleTables>(1) +
                       StepBuffer::bytes_for<SampleRow>(rows));
  sample_tables_.reserve(table_bytes(size_t{1} << 16, 0));
  results_.reserve(StepBuffer::bytes_for<ScoredToken>(rows) *
                   (1 + SamplingParams::kMostTopLogprobs));
}

ModelRunner::~ModelRunner() {
  try {
    while (in_flight() > 0) wait();
  } catch (const std::exception& error) {
    // Queued work may be stuck in a collective, and freeing memory would wait for it.
    rank_.ranks.abort(error.what());
  }
}

void ModelRunner::offload(int host_blocks) {
  host_pool_.reset();
  if (host_blocks > 0) host_pool_ = std::make_shared<HostPool>(rank_.backend, pool_, host_blocks);
}

void ModelRunner::move(std::span<const BlockMove> moves) {
  for (const BlockMove& each : moves) host_pool_->move(each);
}

int ModelRunner::warm_up_blocks() const {
  return std::max(static_cast<int>(largest_plan(settings_, 0).block_tables.size()),
                  drafter_ ? drafter_->warm_up_blocks() : 0);
}

void ModelRunner::warm_up() {
  run_largest_step();
  if (drafter_) drafter_->run_largest_step();
  pool_.resize(0);
}

void ModelRunner::run_largest_step() {
  const StepPlan plan = largest_plan(settings_, rank_.backend.traits().max_logit_rows);
  const bool replay = std::exchange(settings_.replay, false);
  submit(plan, false);
  wait();
  settings_.replay = replay;
}

std::vector<int> ModelRunner::replay_sizes() const {
  std::vector<int> sizes;
  for (int sequences = settings_.max_sequences; settings_.replay && sequences > 0; --sequences) {
    const int size = rank_.backend.replay_size(sequences, settings_.max_sequences);
    if (size == 0 || std::ranges::count(sizes, size) > 0) continue;
    sizes.push_back(size);
    if (!settings_.hosted && model_.predicts()) sizes.push_back(-size);
  }
  for (size_t index = 0, own = sizes.size(); has_draft_ && index < own; ++index)
    sizes.push_back(away_from_zero(sizes[index], kDraftReplays));
  return sizes;
}

int ModelRunner::replay_name(int size) const {
  return away_from_zero(size, target_ != nullptr ? kDraftReplays : 0);
}

std::function<void()> ModelRunner::rehearse(int size) {
  if (std::abs(size) > kDraftReplays) {
    if (!drafter_) return [] {};
    return drafter_->rehearse(away_from_zero(size, -kDraftReplays));
  }
  const StepPlan plan = smallest_plan(settings_);
  Flight& flight = flights_[submitted_ % 2];
  flight.start->record();
  StagedPlan staged = stage(plan, std::abs(size));
  if (loras_) loras_->stage(plan, submitted_, true, staged);
  if (!model_.embeds()) handover_->upload(staged.decoder.count);
  std::function<void()> work = [this, input = staged.decoder] { model_.decode(input, {}, pool_); };
  if (size < 0)
    work = [this, head = stage_head(plan, staged.logit_rows, -size)] { run_head(head); };
  work();
  flight.end->record();
  ++submitted_;
  wait();
  return work;
}

int ModelRunner::replay_size(const StepPlan& plan) const {
  const bool decodes = !plan.tokens.empty() && plan.tokens.size() == plan.sequences[0].size();
  if (!settings_.replay || !decodes || std::ranges::count(plan.tokens, kEmbedded) > 0) return 0;
  return rank_.backend.replay_size(static_cast<int>(plan.tokens.size()), settings_.max_sequences);
}

StagedPlan ModelRunner::stage(const StepPlan& plan, int padded_size) {
  StagedPlan staged = inputs_.stage(plan, submitted_, padded_size);
  staged.decoder.previous_tokens = staged.encoder.previous_tokens = as_tokens(previous_tokens_);
  if (!settings_.hosted && plan.tokens.size() == plan.sequences[0].size()) {
    staged.decoder.decode_kernels = decode_kernels_;
  }
  return staged;
}

void ModelRunner::submit(const StepPlan& plan, bool counted) {
  Flight& flight = flights_[submitted_ % 2];
  flight.start->record();
  flight.counted = counted;
  if (counted) experts_->begin_step();
  const int padded_size = replay_size(plan);
  StagedPlan staged = stage(plan, padded_size);
  if (padded_size == 0 && model_.predicts() && !settings_.records_routes && !feeds_mtp_head_ &&
      Stack::can_keep(plan.logit_rows.size(), plan.tokens.size())) {
    staged.decoder.kept.emplace(std::exchange(staged.logit_rows, nullptr), plan.logit_rows.size());
  }
  if (!plan.hidden_rows.empty()) take_hidden_states(plan, staged.decoder.kept.has_value());
  if (loras_) loras_->stage(plan, submitted_, padded_size > 0, staged);
  move(plan.moves);
  pool_.copy(staged.copies, static_cast<int>(plan.copies.size()));
  model_.embeds() ? stage_embeddings(plan) : handover_->upload(staged.decoder.count);
  if (staged.encoder.count > 0) model_.encode(staged.encoder, encoder_runs_, pool_);
  const auto forward = [this, &staged] { model_.decode(staged.decoder, decoder_runs_, pool_); };
  if (padded_size > 0) {
    rank_.backend.replay(replay_name(padded_size), forward);
  } else if (staged.decoder.count > 0) {
    forward();
  }
  if (!model_.predicts()) handover_->download(static_cast<int>(plan.tokens.size()));
  if (routes_) routes_->download(submitted_, static_cast<int>(plan.tokens.size()));
  unsampled_ = {staged.logit_rows, padded_size};
  if (!plan.samples_later) submit_samples(plan);
}

void ModelRunner::submit_samples(const StepPlan& plan) {
  Flight& flight = flights_[submitted_ % 2];
  const Unsampled step = *std::exchange(unsampled_, std::nullopt);
  flight.result = {};
  if (!plan.logit_rows.empty() && model_.predicts()) {
    const bool replays = !settings_.hosted && std::ssize(plan.logit_rows) <= step.padded_size;
    const Head head = stage_head(plan, step.logit_rows, replays ? step.padded_size : 0);
    const auto work = [this, &head] { run_head(head); };
    replays ? rank_.backend.replay(replay_name(-step.padded_size), work) : work();
    if (host_.rank() == 0) results_.download();
  }
  if (flight.counted) experts_->end_step();
  flight.end->record();
  ++submitted_;
}

void ModelRunner::grow(StepBuffer& buffer, size_t bytes) {
  if (bytes <= buffer.capacity()) return;
  if (in_flight() > 0) await(*flights_[finished_ % 2].end);
  buffer.reserve(std::max(bytes, 2 * buffer.capacity()));
}

void ModelRunner::stage_embeddings(const StepPlan& plan) {
  decoder_runs_.clear();
  encoder_runs_.clear();
  if (plan.embeddings.empty() && plan.encoder_embeddings.empty()) return;
  const auto bytes = [&](const std::vector<float>& values) {
    return StepBuffer::bytes_for<std::byte>(values.size() *
                                            size_of(rank_.backend.traits().partial_type));
  };
  grow(embeddings_, bytes(plan.embeddings) + bytes(plan.encoder_embeddings));
  embeddings_.begin(submitted_);
  add_embeddings(plan.tokens, plan.embeddings, decoder_runs_);
  add_embeddings(plan.encoder_tokens, plan.encoder_embeddings, encoder_runs_);
  embeddings_.upload();
}

void ModelRunner::add_embeddings(std::span<const TokenId> tokens, std::span<const float> values,
                                 std::vector<EmbeddedRun>& runs) {
  const DType type = rank_.backend.traits().partial_type;
  const auto staged = embeddings_.add<std::byte>(values.size() * size_of(type));
  convert(values.data(), DType::float32, staged.host.data(), type, values.size());
  const std::byte* next = staged.device;
  for (int row = 0; row < std::ssize(tokens); ++row) {
    if (tokens[row] != kEmbedded) continue;
    if (runs.empty() || runs.back().rows.end() != row) runs.push_back({{.first = row}, next});
    ++runs.back().rows.count;
    next += hidden_size_ * size_of(type);
  }
}

// With a padded size, all that the result points to is in the same place at every step.
ModelRunner::Head ModelRunner::stage_head(const StepPlan& plan, const int32_t* logit_rows,
                                          int padded_size) {
  Head head{logit_rows, std::max(padded_size, static_cast<int>(plan.logit_rows.size()))};
  if (host_.rank() != 0) return head;
  grow(sample_tables_, table_bytes(plan.adjustments.size(), plan.masks.size()));
  for (StepBuffer* buffer : {&sample_rows_, &sample_tables_, &results_}) buffer->begin(submitted_);
  const int count = std::max(padded_size, static_cast<int>(plan.samples.size()));
  const auto chosen = results_.add<ScoredToken>(count);
  const auto top = results_.add<ScoredToken>(plan.top_count);
  flights_[submitted_ % 2].result = {chosen.host.first(plan.samples.size()), top.host};
  const auto tables = sample_rows_.add<SampleTables>(1);
  tables.host[0] = {sample_tables_.add_copy(plan.adjustments), sample_tables_.add_copy(plan.masks)};
  head.args = {.count = count,
               .vocabulary = vocab_size_,
               .rows = sample_rows_.add_padded<SampleRow>(plan.samples, count, kPaddingRow),
               .adjustments = tables.host[0].adjustments,
               .masks = tables.host[0].masks,
               .previous_tokens = as_tokens(previous_tokens_),
               .tokens = as_tokens(sampled_tokens_),
               .chosen = chosen.device,
               .top = top.device};
  head.tables = tables.device;
  head.targets = plan.logit_targets;
  sample_rows_.upload();
  sample_tables_.upload();
  return head;
}

void ModelRunner::run_head(const Head& head) {
  const bool samples = host_.rank() == 0;
  SampleArgs args = head.args;
  // A few rows at a time: the logits of a whole prompt would take gigabytes.
  const int most = rank_.backend.traits().max_logit_rows;
  const int drawn = head.args.count;
  for (int done = 0; done < head.rows; done += most) {
    const Rows logits = model_.logits(head.logit_rows, {done, std::min(head.rows - done, most)});
    if (!samples) continue;
    args.count = std::clamp(drawn - done, 0, logits.count);
    if (args.count < logits.count) {
      return_logits(logits, args.count, head.targets.subspan(done + args.count - drawn));
    }
    if (args.count == 0) continue;
    args.logits = static_cast<float*>(logits.data);
    args.stride = logits.stride;
    decode_kernels_ != nullptr ? decode_kernels_->sample_with(args, head.tables)
                               : rank_.backend.sample(args);
    args.rows += args.count;
    args.tokens += args.count;
    args.chosen += args.count;
  }

  // The next plan may be made before the host has seen these tokens, so they stay on the devices.
  if (rank_.backend.traits().steps_in_flight == 1 || handover_) return;
  const size_t bytes = head.rows * sizeof(int32_t);
  if (samples) {
    rank_.backend.copy_rows({.from = sampled_tokens_.get(),
                             .from_pitch = bytes,
                             .to = previous_tokens_.get(),
                             .to_pitch = bytes,
                             .count = 1,
                             .bytes = bytes});
  }
  if (host_.size() > 1) rank_.ranks.broadcast(previous_tokens_.get(), bytes);
}

/// Copies the rows from `first` on to the host, and waits for them.
void ModelRunner::return_logits(const Rows& logits, int first, std::span<float* const> targets) {
  Backend& backend = rank_.backend;
  const size_t pitch = pitch_of(logits);
  if (!returned_logits_) {
    returned_logits_ = backend.allocate(backend.traits().max_logit_rows * pitch, Memory::staging);
    logits_returned_ = backend.make_event();
  }
  const int count = logits.count - first;
  const size_t row_bytes = vocab_size_ * sizeof(float);
  backend.download(static_cast<const std::byte*>(logits.data) + first * pitch,
                   returned_logits_.get(), (count - 1) * pitch + row_bytes);
  logits_returned_->record();
  await(*logits_returned_);
  for (int row = 0; row < count; ++row) {
    std::memcpy(targets[row], returned_logits_.get() + row * pitch, row_bytes);
  }
}

void ModelRunner::await(Event& event) {
  event.wait([this] {
    rank_.ranks.check();
    host_.check();
  });
}

StepResult ModelRunner::wait() {
  Flight& flight = flights_[finished_ % 2];
  await(*flight.end);
  if (routes_) flight.result.routes = routes_->read(finished_);
  ++finished_;
  if (flight.counted) experts_->read_step();
  step_seconds_ += flight.end->seconds_since(*flight.start);
  collective_seconds_ = rank_.ranks.seconds();
  return flight.result;
}

RankFigures ModelRunner::figures() const {
  return {.compute_seconds = std::max(0.0, step_seconds_ - collective_seconds_),
          .collective_seconds = collective_seconds_};
}

}  // namespace lockstep
