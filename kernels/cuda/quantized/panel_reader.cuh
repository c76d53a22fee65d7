#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/quantized/format.h"

namespace lockstep::cuda {

/// Which blocks come with a header: the first that is read, and each that starts a run.
struct HeaderCount {
  __device__ void advance(const quantized::Layout& layout) {
    due = --left == 0;
    if (due) left = layout.header_blocks;
  }

  int left = 0;
  bool due = true;
};

/// A `quantized::BlockCursor` in fewer registers.
struct PanelReader {
  __device__ PanelReader(const quantized::Layout& layout, int block) {
    const quantized::BlockCursor start(layout, block);
    header = start.header;
    codes = start.codes;
    headers.left = start.left;
  }

  __device__ void advance(const quantized::Layout& layout) {
    headers.advance(layout);
    header = codes + layout.code_bytes;
    codes = header + (headers.due ? layout.header_bytes : 0);
  }

  unsigned header;  ///< If one is due.
  unsigned codes;
  HeaderCount headers;
};

}  // namespace lockstep::cuda
