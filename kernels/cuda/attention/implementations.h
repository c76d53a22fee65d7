#pragma once

// Attention's implementations beside our own kernels, and the choice among them.

#include <memory>
#include <string>

#include "kernels/cuda/choices.h"
#include "kernels/cuda/queue.h"

namespace lockstep {
class Logger;  // nvcc cannot read its header.
}

namespace lockstep::cuda {

/// cuDNN's paged attention, for a few long causal prefills. Each one's `first_slot` is 0.
class CudnnAttention {
 public:
  virtual ~CudnnAttention() = default;
  /// For the batch's sequences from `first` on. Returns false if it does not take them.
  virtual bool attend(const AttendArgs& args, int first) = 0;
};

/// Loads nothing yet. Null before Hopper, and in a build without cuDNN's headers.
std::unique_ptr<CudnnAttention> make_cudnn_attention(const Queue& queue, int compute_capability,
                                                     Logger log);
/// Such as "cuDNN 9.19.0", or "no cuDNN".
std::string cudnn_version();

/// A batch as cuDNN reads it, in device memory. Places past the batch's end have no tokens.
struct CudnnTables {
  static constexpr int kSequences = 8;

  alignas(16) int32_t query_lens[kSequences];
  alignas(16) int32_t key_lens[kSequences];
  alignas(16) int32_t query_offsets[kSequences + 1];  ///< In elements.
  alignas(16) int32_t out_offsets[kSequences + 1];
};

/// `blocks` has a row of `row_length` for each place.
void fill_cudnn_tables(const AttendArgs& args, int first, CudnnTables* tables, int32_t* blocks,
                       int row_length, const Queue& queue);

/// Like `attend`, which takes the default choices. `cudnn` may be null.
void attend_as_chosen(const AttendArgs& args, const Queue& queue, const Choices& choices,
                      CudnnAttention* cudnn);

}  // namespace lockstep::cuda
