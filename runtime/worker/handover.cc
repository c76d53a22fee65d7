#include "runtime/worker/handover.h"

#include <algorithm>
#include <utility>

namespace lockstep {

Handover::Handover(RankContext rank, const Model& model, int max_tokens)
    : rank_(rank), arrays_(model.passed_on()) {
  for (const Rows& array : arrays_) token_bytes_ += pitch_of(array);
  if (rank.ranks.rank() != 0) return;
  const size_t bytes = token_bytes_ * max_tokens;
  if (!model.embeds()) input_ = rank.backend.allocate(bytes, Memory::staging);
  if (!model.predicts()) output_ = rank.backend.allocate(bytes, Memory::staging);
}

Handover::~Handover() = default;

void Handover::set_input(std::span<const std::byte> states) { given_ = states; }

void Handover::upload(int tokens) {
  std::span<const std::byte> rest = std::exchange(given_, {});
  const size_t given_tokens = rest.size() / token_bytes_;
  std::byte* staged = input_.get();
  for (const Rows& array : arrays_) {
    const size_t bytes = tokens * pitch_of(array);
    if (staged != nullptr) {
      const auto part = rest.first(given_tokens * pitch_of(array));
      rest = rest.subspan(part.size());
      std::fill(std::ranges::copy(part, staged).out, staged + bytes, std::byte());
      rank_.backend.upload(staged, array.data, bytes);
      staged += bytes;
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
