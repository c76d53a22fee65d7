#pragma once

#include <array>
#include <vector>

#include "monitoring/metrics.h"
#include "runtime/models/model.h"

namespace lockstep {

/// Turns a model's counters into each step's figures. All ranks route alike, so one knows them all.
class ExpertLoad {
 public:
  /// The back end and the model outlive it.
  ExpertLoad(Backend& backend, const Model& model, int ranks);

  /// These go around the work of each step that counts. What ran before the first does not.
  void begin_step();
  void end_step();
  /// Once the oldest of those steps has finished.
  void read_step();

  const ExpertFigures& figures() const { return figures_; }

 private:
  const uint32_t* counts(uint64_t copy) const;

  Backend& backend_;
  const Model& model_;
  /// The counters before the oldest step, and after each of two that may be in flight.
  std::array<Buffer, 3> copies_;
  uint64_t copied_ = 0;
  uint64_t read_ = 0;
  std::vector<double> layer_tokens_;  ///< By rank.
  ExpertFigures figures_;
};

}  // namespace lockstep
