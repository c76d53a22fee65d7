#pragma once

#include "kernels/backend.h"

namespace lockstep {

class StateKernels {
 public:
  virtual ~StateKernels() = default;
};

}  // namespace lockstep
