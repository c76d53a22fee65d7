#pragma once

// How outputs reach an event loop. The engine's thread never takes the GIL: it stores them, and
// makes a file descriptor readable.

#include <lockstep/chat.h>
#include <lockstep/engine.h>
#include <nanobind/nanobind.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

namespace lockstep::python {

/// Tells one loop which of its streams have outputs.
class Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  Doorbell();
  ~Doorbell();
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;

  int fileno() const { return descriptor_; }
  void ring(int64_t key);
  /// The keys since the last call.
  nanobind::list take();

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<int64_t> keys_;
};

/// One request. Each method needs the GIL.
class Stream {
 public:
  Stream(Doorbell& doorbell, int64_t key);

  void submit(Engine& engine, Request request, const std::optional<ChatParser>& parser);
  /// It may come before `submit`, or during it on another thread.
  void abort(Engine& engine);
  /// What each choice has gained since the last call.
  nanobind::list take();

 private:
  struct Unread;

  std::shared_ptr<Unread> unread_;
  std::stop_source aborted_;
  std::optional<RequestId> id_;
  std::optional<ChatParser> parser_;
  std::map<int, ChatParser> parsers_;  ///< By choice.
};

void bind_streams(nanobind::module_& module);

}  // namespace lockstep::python
