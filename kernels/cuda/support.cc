#include "kernels/cuda/support.h"

#include "core/dtype.h"
#include "core/fail.h"

namespace lockstep::cuda {

void require_half_type(DType type) {
  if (type == DType::float16 || type == DType::bfloat16) return;
  reject("CUDA computes in float16 or bfloat16, not {}", name_of(type));
}

void require_cache_type(DType cache_type, DType type) {
  if (cache_type == type || cache_type == DType::fp8_e4m3 || cache_type == DType::fp8_e5m2) return;
  reject("the cache is {}, but on CUDA it must be {}, like what goes into it, or FP8",
         name_of(cache_type), name_of(type));
}

void require_head_dim(int head_dim) {
  constexpr int kLargest = 576;
  if (head_dim > kLargest) {
    reject("the head size is {}, but CUDA attention takes at most {}", head_dim, kLargest);
  }
}

}  // namespace lockstep::cuda
