#pragma once

// The arguments of the calls that pause an engine, and change its weights.

#include <lockstep/engine.h>

#include <deque>
#include <span>
#include <vector>

#include "runtime/python/arguments.h"

namespace lockstep::python {

PauseMode read_pause_mode(const Arguments& given);

/// Named tensors, which stay alive as long as this does.
class GivenWeights {
 public:
  /// From pairs of a name and a tensor.
  explicit GivenWeights(const nanobind::list& pairs);

  std::span<const NamedTensor> tensors() const { return tensors_; }

 private:
  std::vector<nanobind::ndarray<nanobind::ro>> held_;
  std::deque<nanobind::dlpack::dltensor> described_;
  std::vector<NamedTensor> tensors_;
};

}  // namespace lockstep::python
