#include "runtime/worker/expert_load.h"

#include <algorithm>

#include "parallel/weights/expert_weights.h"

namespace lockstep {

ExpertLoad::ExpertLoad(Backend& backend, const Model& model, int ranks)
    : backend_(backend), model_(model), layer_tokens_(ranks) {
  for (Buffer& copy : copies_)
    copy = backend.allocate(model.needs().counters * sizeof(uint32_t), Memory::staging);
  for (const CountedExperts& layer : model.needs().experts)
    figures_.tokens.resize(std::max<size_t>(figures_.tokens.size(), layer.counters.count));
  figures_.rank_tokens.resize(ranks);
}

void ExpertLoad::begin_step() {
  if (copied_ == 0) end_step();
}

void ExpertLoad::end_step() {
  backend_.download(model_.counters(), copies_[copied_++ % copies_.size()].get(),
                    model_.needs().counters * sizeof(uint32_t));
}

const uint32_t* ExpertLoad::counts(uint64_t copy) const {
  return reinterpret_cast<const uint32_t*>(copies_[copy % copies_.size()].get());
}

void ExpertLoad::read_step() {
  const uint32_t* before = counts(read_);
  const uint32_t* after = counts(++read_);
  const auto ranks = static_cast<int>(layer_tokens_.size());
  std::ranges::fill(figures_.tokens, 0);
  std::ranges::fill(figures_.rank_tokens, 0);
  figures_.busiest_tokens = 0;
  for (const auto& [counters, width] : model_.needs().experts) {
    const ExpertDeal deal{counters.count, width, ranks};
    std::ranges::fill(layer_tokens_, 0);
    for (int expert = 0; expert < counters.count; ++expert) {
      // Unsigned, so a counter may wrap round.
      const double tokens = after[counters.first + expert] - before[counters.first + expert];
      if (tokens == 0) continue;
      figures_.tokens[expert] += tokens;
      for (int part = 0; part < deal.parts(); ++part) {
        const int rank = (deal.first_rank(expert) + part) % ranks;
        layer_tokens_[rank] += tokens * deal.columns(expert, rank).count / width;
      }
    }
    for (int rank = 0; rank < ranks; ++rank) figures_.rank_tokens[rank] += layer_tokens_[rank];
    figures_.busiest_tokens += std::ranges::max(layer_tokens_);
  }
}

}  // namespace lockstep
