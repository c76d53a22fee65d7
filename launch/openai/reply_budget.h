#pragma once

#include <lockstep/request.h>

#include <atomic>
#include <cstdint>

namespace lockstep::openai {

struct ParsedRequest;

// A reply's size is reckoned from its tokens, before it is written, and a little above its text's.

/// The most that one call may hold at once: all of a reply, or what a stream has yet to send.
inline constexpr uint64_t kMaxReplyBytes = uint64_t{256} << 20;

/// What the open calls of a server may hold together.
struct ReplyBudget {
  const uint64_t limit;
  std::atomic<uint64_t> used = 0;
};

uint64_t reply_bytes(const Output& output);
/// Of the prompts' text and ids, where the reply repeats them.
uint64_t echoed_bytes(const ParsedRequest& request);
/// Throws if the reply is sure to be too large.
void check_reply_size(const ParsedRequest& request, int max_model_len);

/// One call's part of the budgets.
class ReplyClaim {
 public:
  /// With no `total`, only the limit on one reply holds.
  explicit ReplyClaim(ReplyBudget* total) : total_(total) {}
  ~ReplyClaim() { resize(0); }
  ReplyClaim(const ReplyClaim&) = delete;
  ReplyClaim& operator=(const ReplyClaim&) = delete;

  /// Throws a `Refusal`, and changes nothing, if that is past a limit.
  void grow(uint64_t bytes);
  void shrink(uint64_t bytes) { resize(bytes_ - bytes); }
  uint64_t bytes() const { return bytes_; }

 private:
  void resize(uint64_t bytes);

  ReplyBudget* total_;
  uint64_t bytes_ = 0;
};

}  // namespace lockstep::openai
