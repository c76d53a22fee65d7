#pragma once

#include <lockstep/engine.h>

#include <chrono>
#include <memory>
#include <vector>

namespace lockstep {

/// Requests whose caller wants each choice whole, and not as a stream.
class FinalOutputs {
 public:
  /// Submits all of them, or throws and submits none. It takes over their `on_output`.
  FinalOutputs(Engine& engine, std::vector<Request> requests);
  /// Cancels those that have not finished.
  ~FinalOutputs();
  FinalOutputs(const FinalOutputs&) = delete;
  FinalOutputs& operator=(const FinalOutputs&) = delete;

  /// Waits until all have finished or the time is up, and says how many have not.
  size_t wait(std::chrono::milliseconds timeout) const;
  /// For each request, one output for each choice, in order. Call it once all have finished.
  std::vector<std::vector<Output>> take();

 private:
  struct Shared;

  Engine& engine_;
  std::shared_ptr<Shared> shared_;
  std::vector<RequestId> ids_;
};

}  // namespace lockstep
