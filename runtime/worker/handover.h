#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/models/model.h"

namespace lockstep {

class DeviceCommunicator;

/// Moves a step's hidden states into and out of a stage's devices. They come and go by way of its
/// first rank: through its host memory, or once `connect` has been called, from GPU to GPU.
class Handover {
 public:
  Handover(RankContext rank, const Model& model, int max_tokens);
  ~Handover();

  /// On each stage's first rank, with the ranks of those before and after them.
  void connect(DeviceCommunicator& gpus, int previous, int next);
  /// In place of `set_input`: the next step starts from so many tokens that the stage before sends.
  void expect_input(int tokens);
  /// Takes those in ahead of their step, and gives them as `set_input` wants them.
  std::vector<std::byte> collect_input(int tokens);
  /// Once a step has finished: waits until the next stage has taken what it left.
  void send_output(int tokens);
  bool connected() const { return gpus_ != nullptr; }

  /// On the stage's first rank, while no step is in flight: what the next one starts from.
  void set_input(std::span<const std::byte> states);
  /// Queues that for all the stage's ranks. Rows of padding, and a trial's, are zeros.
  void upload(int tokens);
  /// Queues the copy of what the layers have left.
  void download(int tokens);
  /// On the stage's first rank, once the step has finished.
  std::span<const std::byte> output() const { return {output_.get(), output_bytes_}; }

 private:
  void await_transfers();

  RankContext rank_;
  std::vector<Rows> arrays_;
  size_t token_bytes_ = 0;
  std::span<const std::byte> given_;
  Buffer input_;
  Buffer output_;
  size_t output_bytes_ = 0;
  DeviceCommunicator* gpus_ = nullptr;
  int previous_ = 0;
  int next_ = 0;
  int expected_tokens_ = 0;
  std::unique_ptr<Event> transferred_;
};

}  // namespace lockstep
