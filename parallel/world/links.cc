#include "parallel/world/links.h"

#include <fmt/core.h>

namespace lockstep {

std::string Links::abort(const std::exception& error) const {
  std::string own = error.what();
  // An error that came from another rank already names it.
  if (control->size() > 1 && !own.starts_with("rank ")) {
    own = fmt::format("rank {}: {}", control->rank(), own);
  }
  const std::string& reason = vitals->alarm().raise(own);
  control->abort(reason);
  data->abort(reason);
  if (stage_control) stage_control->abort(reason);
  return reason;
}

}  // namespace lockstep
