#pragma once

#include <lockstep/chat.h>
#include <lockstep/engine.h>

#include <functional>
#include <string>
#include <vector>

#include "launch/cli/commands.h"

namespace lockstep::cli {

/// Runs one request, and gives its outputs to `take` on the caller's thread. It is cancelled once
/// `interrupted`, which is optional, returns true. Throws if it fails.
void stream_answer(Engine& engine, Request request, const std::function<void(const Output&)>& take,
                   const std::function<bool()>& interrupted = {});

/// The messages so far, starting with the system prompt if there is one.
class Conversation {
 public:
  /// Throws if the model cannot hold one.
  Conversation(const Engine& engine, const ChatOptions& options);

  /// The prompt that asks for an answer to `question`, after the turns so far.
  std::vector<TokenId> ask(const std::string& question) const;
  void add_turn(std::string question, std::string answer);
  void clear() { turns_.clear(); }
  bool empty() const { return turns_.empty(); }

 private:
  ChatFormat format_;
  const ChatOptions& options_;
  std::vector<std::pair<std::string, std::string>> turns_;
};

}  // namespace lockstep::cli
