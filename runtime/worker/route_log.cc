#include "runtime/worker/route_log.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/expert_kernels.h"

namespace lockstep {

RouteLog::RouteLog(Backend& backend, const Activations& routes, int max_tokens)
    : backend_(backend), routes_(routes.first(0)) {
  for (Copy& copy : copies_)
    copy.choices = backend.allocate(max_tokens * pitch_of(routes_), Memory::staging);
}

void RouteLog::download(uint64_t step, int tokens) {
  Copy& copy = copies_[step % copies_.size()];
  copy.bytes = tokens * pitch_of(routes_);
  backend_.download(routes_.data, copy.choices.get(), copy.bytes);
}

std::span<const uint16_t> RouteLog::read(uint64_t step) {
  Copy& copy = copies_[step % copies_.size()];
  const std::span choices(reinterpret_cast<const ExpertChoice*>(copy.choices.get()),
                          std::exchange(copy.bytes, 0) / sizeof(ExpertChoice));
  experts_.resize(choices.size());
  std::ranges::transform(choices, experts_.begin(), [](const ExpertChoice& choice) {
    return static_cast<uint16_t>(choice.expert);
  });
  return experts_;
}

void append_routes(std::vector<uint16_t>& earlier, std::span<const uint16_t> later, size_t tokens) {
  if (later.empty()) return;
  std::vector<uint16_t> joined;
  joined.reserve(earlier.size() + later.size());
  for (size_t token = 0; token < tokens; ++token) {
    for (const std::span<const uint16_t> stage : {std::span<const uint16_t>(earlier), later}) {
      const size_t width = stage.size() / tokens;
      std::ranges::copy(stage.subspan(token * width, width), std::back_inserter(joined));
    }
  }
  earlier = std::move(joined);
}

}  // namespace lockstep
