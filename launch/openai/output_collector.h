#pragma once

#include <lockstep/engine.h>

#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "launch/openai/reply_budget.h"

namespace lockstep::openai {

/// An output, and which of a call's prompts it answers.
struct Delivery {
  size_t prompt = 0;
  Output output;
};

/// Carries a call's outputs from the engine's thread, which never waits for the reader. A stream
/// gets them one by one, and its requests pause while too many are unread. Any other call gets one
/// for each choice, in order, once all are finished.
class OutputCollector {
 public:
  /// Throws if `total`, which may be null, has no room for what the reply echoes.
  OutputCollector(Engine& engine, const ParsedRequest& request, ByteBudget* total,
                  std::function<void()> on_ready);

  /// Names the requests to pause. Their outputs may have begun to come.
  void expect(std::vector<RequestId> requests);
  void put(size_t prompt, Output output);
  /// Throws if the outputs were past their budget, or memory ran out.
  std::optional<Delivery> take();
  bool ready() const;
  /// Whether the engine has put all that it will.
  bool complete() const;
  /// About how large the reply is, or the unread part of a stream.
  uint64_t bytes() const;
  /// Drops what it holds. Once this returns, `on_ready` will not run again.
  void close();

 private:
  /// Returns whether the collector was empty and no longer is.
  bool store(size_t prompt, Output output);
  void set_paused(bool paused);
  void discard();

  Engine& engine_;
  const bool streams_;
  mutable std::mutex mutex_;
  size_t unfinished_prompts_;
  std::map<std::pair<size_t, int>, Output> growing_;  ///< By prompt and choice.
  std::deque<Delivery> deliveries_;
  ByteClaim claim_;
  uint64_t unread_ = 0;  ///< The part of that claim in a stream's deliveries.
  std::vector<RequestId> requests_;
  bool paused_ = false;
  std::exception_ptr failure_;
  bool closed_ = false;

  std::mutex callback_mutex_;
  std::function<void()> on_ready_;
};

}  // namespace lockstep::openai
