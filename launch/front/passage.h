#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/dialects/response_store.h"
#include "launch/openai/byte_budget.h"
#include "launch/server/http.h"

namespace lockstep::front {

/// Carries a reply from the dispatcher's thread to the exchange that sends it.
class Outbox {
 public:
  explicit Outbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  /// Adds a part, which joins any that is unread.
  void put(HttpReply part);
  std::optional<HttpReply> take();
  size_t unread() const;
  bool ready() const;
  /// Once this returns, `wake` will not run again.
  void close();

 private:
  mutable std::mutex mutex_;
  std::optional<HttpReply> unread_;
  std::function<void()> wake_;
};

/// What the front's requests share.
struct Commons {
  openai::ByteBudget replies;
  dialects::ResponseStore responses;
  const std::vector<std::string>& api_keys;
  const uint64_t seed;
  std::atomic<uint64_t> seeds_given = 0;
};

/// One request on its way through the front: what a replica is sent, and what becomes of the
/// frames that come back. Once it is made, only its outbox is for other threads than the
/// dispatcher's.
class Passage {
 public:
  /// Throws if the body is not JSON. The rest is for a replica to judge.
  Passage(HttpRequest request, std::optional<size_t> key, Commons& commons,
          std::function<void()> wake);

  const std::string& id() const { return id_; }
  const std::string& path() const { return path_; }
  /// Whether it asks for an answer, and so goes as an order. Any other goes as it is.
  bool relayed() const { return relayed_; }
  /// A replica that has these has most of the prompt cached. A stored response's is the last.
  const std::vector<uint64_t>& prefixes() const { return prefixes_; }
  Outbox& outbox() { return outbox_; }

  /// For the next replica. Whatever the last one sent of a frame is dropped.
  std::string begin_attempt();
  /// False once its journal has grown past the limit.
  bool resumable() const { return resumable_; }
  /// A replica has taken it.
  void accept();
  /// Throws a `Refusal` for a failure that a replica's bytes tell of, or if they find no room.
  void receive(std::string_view bytes);
  /// Of the replica that began the answer, at that time. Empty until one has.
  const std::string& identity() const { return identity_; }
  /// How many the journal has had.
  size_t outputs() const { return outputs_; }
  /// Ends a request that went as it is.
  void answer_as_received() { answer(std::move(partial_)); }
  void fail(const openai::Refusal& error);

  bool ended() const { return ended_; }
  /// For the log.
  const std::string& outcome() const { return outcome_; }
  const std::string& usage() const { return usage_; }

 private:
  void read_order(const std::string& body);
  void send_events(std::string_view events, bool more);
  void answer(std::string body);
  void end(std::string_view frame);
  std::string failure_events(const openai::Refusal& error) const;

  const std::string id_;
  const std::string path_;
  const std::optional<size_t> key_;
  Commons& commons_;
  const bool relayed_;
  bool streams_ = false;
  std::string message_;  ///< The order, or the body.
  std::vector<uint64_t> prefixes_;
  std::string journal_;
  std::string identity_;
  std::string partial_;  ///< The start of a frame, or of a plain reply.
  openai::ByteClaim claim_;
  Outbox outbox_;
  size_t outputs_ = 0;
  bool resumable_ = true;
  bool accepted_ = false;
  bool ended_ = false;
  std::string outcome_ = "cancelled";
  std::string usage_;
  // A failed stream of the Responses API repeats its first event, and numbers its last.
  std::string first_event_;
  int events_ = 0;
};

/// The error in a replica's reply, in OpenAI's form or Anthropic's.
openai::Refusal refusal_in(int status, std::string_view body);

}  // namespace lockstep::front
