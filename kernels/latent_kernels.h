#pragma once

#include "kernels/backend.h"

namespace lockstep {

class LatentKernels {
 public:
  virtual ~LatentKernels() = default;
};

}  // namespace lockstep
