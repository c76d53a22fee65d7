#pragma once

#include <lockstep/engine.h>

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "core/json.h"
#include "launch/openai/dialect.h"
#include "launch/openai/model.h"
#include "launch/openai/reply.h"
#include "launch/openai/reply_budget.h"

namespace lockstep::openai {

/// The engine must outlive the result.
Model model_of(const Engine& engine, const ChatParsers& parsers);

/// A salt that no request with another API key can have.
std::string salt_under(std::optional<size_t> key, const std::string& salt);

/// For the end of a request's line in the log.
std::string describe_usage(const Usage& usage);

struct CallOptions {
  Dialect dialect;
  std::string request_id;     ///< The reply's `id` ends with this.
  bool allow_stream = false;  ///< If not, `"stream": true` is refused.
  /// Runs once when an unstreamed call has finished, and whenever a stream has new events. It runs
  /// on the engine's thread, perhaps before `submit` returns, and never after the
  /// destructor has. It should only wake another thread, and must not use the call.
  std::function<void()> on_ready;
  /// Which of the server's API keys it came with. No cached prefix is shared across keys.
  std::optional<size_t> key;
  ByteBudget* replies = nullptr;  ///< If set, it outlives the call.
  std::stop_token abandoned;      ///< Makes `submit` give up a compile.
  /// A choice that the engine cancels ends with the reason "abort". Otherwise the call fails.
  bool tells_abort = false;
};

/// One request for an answer, from its body to its reply. One thread at a time may use it.
class Call {
 public:
  /// Checks and tokenizes the request. Give what this or `submit` throws to the dialect's
  /// `error_reply`. The body must last until then.
  Call(Engine& engine, const Model& model, const Json& body, CallOptions options);
  /// Cancels what is unfinished.
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Whether `submit` may have a grammar to compile, which can take seconds.
  bool constrained() const;
  void submit();
  /// For each prompt, as much of its request as names its cache.
  std::vector<Request> lookups() const;

  bool streams() const;
  /// Whether the reply repeats or scores the prompt, so that even one event may be large.
  bool carries_prompt() const;
  /// About how much `reply` would write now.
  uint64_t reply_bytes() const;
  /// Whether `reply` may be called, or `next_events` has something to give.
  bool ready() const;

  /// The whole reply of an unstreamed call, once. Its status is 500 or more if the engine failed.
  Reply reply();

  /// A stream's next server-sent events, a bounded number at a time.
  std::string next_events();
  /// Once `next_events` has given the last: a 200 with no body, or the error that it reported.
  const std::optional<Reply>& stream_end() const;

  /// The tokens in what `reply` or `next_events` has given so far.
  Usage usage() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::openai
