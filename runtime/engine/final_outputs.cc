#include "runtime/engine/final_outputs.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <utility>

namespace lockstep {

/// The callbacks hold this, since a cancelled request still gets its last output.
struct FinalOutputs::Shared {
  std::mutex mutex;
  std::condition_variable finished;
  std::vector<std::map<int, Output>> choices;
  size_t unfinished = 0;

  void add(size_t index, Output output) {
    const std::scoped_lock lock(mutex);
    const bool last = output.last;
    Output& whole = choices[index][output.choice];
    whole.append(std::move(output));
    if (last && --unfinished == 0) finished.notify_all();
  }
};

FinalOutputs::FinalOutputs(Engine& engine, std::vector<Request> requests)
    : engine_(engine), shared_(std::make_shared<Shared>()) {
  shared_->choices.resize(shared_->unfinished = requests.size());
  for (size_t index = 0; index < requests.size(); ++index) {
    requests[index].on_output = [shared = shared_, index](Output output) {
      shared->add(index, std::move(output));
    };
  }
  ids_ = engine.submit(std::move(requests));
}

FinalOutputs::~FinalOutputs() {
  if (wait({}) == 0) return;
  for (const RequestId id : ids_) engine_.cancel(id);
}

size_t FinalOutputs::wait(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(shared_->mutex);
  shared_->finished.wait_for(lock, timeout, [&] { return shared_->unfinished == 0; });
  return shared_->unfinished;
}

std::vector<std::vector<Output>> FinalOutputs::take() {
  const std::scoped_lock lock(shared_->mutex);
  std::vector<std::vector<Output>> answers;
  for (std::map<int, Output>& choices : shared_->choices) {
    std::vector<Output>& answer = answers.emplace_back();
    for (auto& [choice, output] : choices) {
      output.last = answer.size() + 1 == choices.size();
      answer.push_back(std::move(output));
    }
  }
  return answers;
}

}  // namespace lockstep
