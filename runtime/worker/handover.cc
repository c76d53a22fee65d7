#include "runtime/worker/handover.h"

#include <algorithm>
#include <utility>

#include "parallel/transport/device_module.h"

namespace lockstep {

Handover::Handover(RankContext rank, const Model& model, int max_tokens)
    : rank_(rank), arrays_(model.passed_on()) {
  for (const Rows& array : arrays_) token_bytes_ += pitch_of(array);
  if (rank.ranks.rank() != 0) return;
  const size_t bytes = token_bytes_ * max_tokens;
  if (!model.embeds()) input_ = rank.backend.allocate(bytes, Memory::staging);
  if (!model.predicts()) output_ = rank.backend.allocate(bytes, Memory::staging);
}

// After a failure a transfer may wait for ever, and so would freeing its memory.
Handover::~Handover() {
  try {
    if (gpus_) gpus_->check();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the check has aborted it.
  }
}

void Handover::connect(DeviceCommunicator& gpus, int previous, int next) {
  gpus_ = &gpus;
  previous_ = previous;
  next_ = next;
  transferred_ = rank_.backend.make_event();
  output_.reset();
}

void Handover::expect_input(int tokens) { expected_tokens_ = tokens; }

std::vector<std::byte> Handover::collect_input(int tokens) {
  std::byte* staged = input_.get();
  for (const Rows& array : arrays_) {
    const size_t bytes = tokens * pitch_of(array);
    if (bytes == 0) continue;
    gpus_->receive(array.data, bytes, previous_);
    rank_.backend.download(array.data, staged, bytes);
    staged += bytes;
  }
  await_transfers();
  return {input_.get(), staged};
}

void Handover::send_output(int tokens) {
  if (tokens == 0) return;
  for (const Rows& array : arrays_) gpus_->send(array.data, tokens * pitch_of(array), next_);
  await_transfers();
}

void Handover::await_transfers() {
  transferred_->record();
  transferred_->wait([this] { gpus_->check(); });
}

void Handover::set_input(std::span<const std::byte> states) { given_ = states; }

void Handover::upload(int tokens) {
  std::span<const std::byte> rest = std::exchange(given_, {});
  const size_t given_tokens = rest.size() / token_bytes_;
  const size_t sent_tokens = std::exchange(expected_tokens_, 0);
  std::byte* staged = input_.get();
  for (const Rows& array : arrays_) {
    const size_t bytes = tokens * pitch_of(array);
    const size_t sent = sent_tokens * pitch_of(array);
    if (sent > 0) gpus_->receive(array.data, sent, previous_);
    if (staged != nullptr && sent < bytes) {
      const auto part = rest.first(given_tokens * pitch_of(array));
      rest = rest.subspan(part.size());
      std::byte* end = staged + (bytes - sent);
      std::fill(std::ranges::copy(part, staged).out, end, std::byte());
      rank_.backend.upload(staged, static_cast<std::byte*>(array.data) + sent, bytes - sent);
      staged = end;
    }
    if (rank_.ranks.size() > 1) rank_.ranks.broadcast(array.data, bytes);
  }
}

void Handover::download(int tokens) {
  output_bytes_ = 0;
  if (!output_) return;
  for (const Rows& array : arrays_) {
    const size_t bytes = tokens * pitch_of(array);
    rank_.backend.download(array.data, &output_[output_bytes_], bytes);
    output_bytes_ += bytes;
  }
}

}  // namespace lockstep
