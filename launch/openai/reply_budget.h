#pragma once

#include <lockstep/request.h>

#include <cstdint>

#include "launch/openai/byte_budget.h"

namespace lockstep::openai {

struct ParsedRequest;

// A reply's size is reckoned from its tokens, before it is written, and a little above its text's.

/// The most that one call may hold at once: all of a reply, or what a stream has yet to send.
inline constexpr uint64_t kMaxReplyBytes = uint64_t{256} << 20;

uint64_t reply_bytes(const Output& output);
/// Of the prompts' text and ids, where the reply repeats them.
uint64_t echoed_bytes(const ParsedRequest& request);
/// Throws if the reply is sure to be too large.
void check_reply_size(const ParsedRequest& request, int max_model_len);
/// Throws a `Refusal`, and changes nothing, if that is past the limit on one reply or on all.
void grow_reply(ByteClaim& claim, uint64_t bytes);

}  // namespace lockstep::openai
