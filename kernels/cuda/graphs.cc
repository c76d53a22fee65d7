#include "kernels/cuda/graphs.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"
#include "kernels/cuda/check.h"

namespace lockstep::cuda {
namespace {

/// A larger step takes the device so long that launching it kernel by kernel costs nothing.
constexpr int kLargestSize = 512;

/// Ends a capture even if the work throws, so that the stream stays usable.
class Capture {
 public:
  using Result = Handle<cudaGraph_t, cudaGraphDestroy>;

  // In the global mode, a rank that allocates on another thread would break this one's capture.
  explicit Capture(cudaStream_t stream) : stream_(stream) {
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() {
    if (Result abandoned; open_) end(abandoned);
  }

  Result finish() {
    Result graph;
    check(end(graph), "cudaStreamEndCapture");
    return graph;
  }

 private:
  cudaError_t end(Result& result) {
    open_ = false;
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &graph);
    result.reset(graph);
    return status;
  }

  cudaStream_t stream_;
  bool open_ = true;
};

}  // namespace

// 1, 2, 4, 8, then steps of 8 up to 64, and from there four steps to each doubling.
int Graphs::padded_size(int sequences, int limit) {
  if (sequences < 1 || sequences > std::min(limit, kLargestSize)) return 0;
  const int power = static_cast<int>(std::bit_ceil(static_cast<unsigned>(sequences)));
  return std::min(power <= 8 ? power : round_up(sequences, std::max(power / 8, 8)), limit);
}

void Graphs::replay(int size, const std::function<void()>& work) {
  if (const auto found = graphs_.find(size); found != graphs_.end()) {
    return check(cudaGraphLaunch(found->second.get(), queue_.stream()), "cudaGraphLaunch");
  }
  work();
  record(size, work);
}

void Graphs::record(int size, const std::function<void()>& work) {
  Capture capture(queue_.stream());
  work();
  const Capture::Result recorded = capture.finish();
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, recorded.get(), 0), "cudaGraphInstantiateWithFlags");
  Graph made(graph);
  // Otherwise its first launch would, in the middle of a step.
  check(cudaGraphUpload(graph, queue_.stream()), "cudaGraphUpload");
  graphs_[size] = std::move(made);
}

}  // namespace lockstep::cuda
