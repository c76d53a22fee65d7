#pragma once

// The module builds without cuDNN's headers, and with ones from before its paged caches.

#if __has_include(<cudnn_graph.h>)
#include <cudnn_version.h>
#endif

#if defined(CUDNN_VERSION) && CUDNN_VERSION >= 90500
#define LOCKSTEP_HAS_CUDNN
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#endif
