#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/text/detokenizer.h"
#include "monitoring/metrics.h"
#include "runtime/chat/reasoning_parser.h"
#include "runtime/engine/stop_strings.h"
#include "runtime/scheduling/scheduler.h"

namespace lockstep {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

/// An accepted request on its way to the engine's thread.
struct Submission {
  std::shared_ptr<const Task> task;
  std::function<void(Output)> on_output;
  Clock::time_point arrival;
  std::string fingerprint;  ///< As in `Request`.
};

/// Turns one request's tokens into its outputs: text, stop strings, and its metrics.
class RequestState {
 public:
  /// `tokenizer` may be null. Appends the last output of each resumed choice that has ended
  /// already.
  RequestState(Submission submission, const Tokenizer* tokenizer, Metrics& metrics,
               std::vector<Output>& outputs);

  void note_start(Clock::time_point now) { start_ = now; }
  /// Nothing while the prompt is only partly read. A stop string can end the choice here, and the
  /// same step's later tokens then give nothing.
  std::optional<Output> advance(Progress& progress, Clock::time_point now);
  /// Ends every unfinished choice, and appends their outputs.
  void end(FinishReason reason, const std::string& error, std::vector<Output>& outputs);
  /// Empty if its outputs are polled.
  const std::function<void(Output)>& callback() const { return submission_.on_output; }

  /// A request that goes on from here.
  Request remainder() const;

 private:
  struct Choice {
    chat::ReasoningSkipper reasoning;
    StopStrings stops;  ///< They get what follows the reasoning.
    std::optional<Detokenizer> detokenizer;
    std::vector<TokenId> tokens;
    std::string resumed_text;
    std::vector<PositionLogprobs> prompt_logprobs;  ///< Those that it computed itself.
    std::optional<Clock::time_point> first_output;
    std::optional<Clock::time_point> latest_output;
    bool finished = false;
    int preemptions = 0;
    std::shared_ptr<const std::vector<uint16_t>> routes;
  };

  void resume(const ResumedChoice& resumed, std::vector<Output>& outputs);
  void add_token(Choice& choice, TokenId token, Output& output) const;
  std::string hidden_stop_text(const Choice& choice, TokenId token) const;
  void write_text(Choice& choice, Output& output) const;
  void finish(Choice& choice, Output& output, Clock::time_point now);

  Submission submission_;
  const Task& task_;
  const Tokenizer* tokenizer_;
  Metrics& metrics_;
  std::vector<Choice> choices_;
  int unfinished_;
  int cached_tokens_ = 0;
  Clock::time_point start_;
  bool has_output_ = false;
};

}  // namespace lockstep
