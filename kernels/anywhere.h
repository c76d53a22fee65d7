#pragma once

/// Marks a function that is written once for the CPU and for CUDA.
#ifdef __CUDACC__
#define LOCKSTEP_ANYWHERE __host__ __device__ inline
#else
#define LOCKSTEP_ANYWHERE inline
#endif
