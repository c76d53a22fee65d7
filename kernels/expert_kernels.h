#pragma once

#include "kernels/backend.h"

namespace lockstep {

class ExpertKernels {
 public:
  virtual ~ExpertKernels() = default;
};

}  // namespace lockstep
