#pragma once

#include <exception>
#include <memory>
#include <string>

#include "parallel/transport/communicator.h"
#include "parallel/transport/ring.h"
#include "parallel/world/mesh.h"
#include "parallel/world/processes.h"
#include "parallel/world/watch/vitals.h"

namespace lockstep {

/// One rank's host communicators. They are apart so that waiting for work is not counted as
/// time in the model's collectives.
struct Links {
  std::unique_ptr<Vitals> vitals;
  std::unique_ptr<Communicator> control;
  std::unique_ptr<Communicator> data;  ///< Among its stage's ranks.
  Mesh mesh;
  std::unique_ptr<Communicator> stage_control;  ///< Null with one stage.
  std::unique_ptr<Ring> ring;                   ///< Null unless it leads one of several stages.
  bool ranks_are_threads = false;
  Neighbours neighbours;  ///< With whom the job shares this host.

  /// `control`, among its stage's ranks.
  Communicator& stage() const { return stage_control ? *stage_control : *control; }
  /// Tells all ranks that this one has failed. Returns the first failure, which names its rank.
  std::string abort(const std::exception& error) const;
};

}  // namespace lockstep
