#include "launch/openai/reply_budget.h"

#include <fmt/format.h>

#include <algorithm>

#include "launch/openai/request.h"

namespace lockstep::openai {
namespace {

constexpr uint64_t kTokenBytes = 8;
constexpr uint64_t kLogprobBytes = 96;
constexpr uint64_t kRouteBytes = 3;

uint64_t position_bytes(std::optional<int> top) {
  // The engine refuses more alternatives, and in better words.
  return top ? kLogprobBytes * (1 + std::clamp(*top, 0, SamplingParams::kMostTopLogprobs)) : 0;
}

uint64_t prompt_tokens(const ParsedRequest& request) {
  uint64_t tokens = 0;
  for (const Prompt& prompt : request.prompts) tokens += prompt.tokens.size();
  return tokens;
}

[[noreturn]] void refuse(std::string field) {
  throw Refusal(400, "reply_too_large",
                fmt::format("the reply would pass the limit of {} bytes; stream it, split the "
                            "request, or lower n, max_tokens or logprobs",
                            kMaxReplyBytes),
                std::move(field));
}

}  // namespace

uint64_t reply_bytes(const Output& output) {
  uint64_t bytes = output.text.size() + kTokenBytes * output.tokens.size();
  bytes += kRouteBytes * output.routed_experts.size();
  for (const auto* positions : {&output.logprobs, &output.prompt_logprobs}) {
    for (const PositionLogprobs& position : *positions)
      bytes += position_bytes(position.top.size());
  }
  return bytes;
}

// A prompt is computed once, but the reply may repeat it for each choice.
uint64_t echoed_bytes(const ParsedRequest& request) {
  const uint64_t n = std::max(request.sampling.n, 1);
  uint64_t bytes = 0;
  for (const Prompt& prompt : request.prompts) {
    const uint64_t ids = kTokenBytes * prompt.tokens.size();
    if (request.echo) bytes += n * (prompt.echo_text ? prompt.echo_text->size() : ids);
    if (request.return_token_ids) bytes += (request.route == Route::chat ? 1 : n) * ids;
  }
  return bytes;
}

void check_reply_size(const ParsedRequest& request, int max_model_len) {
  const SamplingParams& sampling = request.sampling;
  const uint64_t n = std::max(sampling.n, 1);
  const uint64_t of_prompts =
      echoed_bytes(request) + n * prompt_tokens(request) * position_bytes(sampling.prompt_logprobs);
  if (of_prompts > kMaxReplyBytes) refuse(n > 1 ? "n" : "prompt");

  const bool runs_out = sampling.ignore_eos && sampling.stop.empty() &&
                        sampling.stop_token_ids.empty() && !request.constrained();
  const int sure = runs_out ? sampling.max_tokens.value_or(0) : sampling.min_tokens;
  if (sure < 0 || sure > max_model_len) return;  // The engine has better words for these.
  const uint64_t each = request.stream ? 0 : kTokenBytes + position_bytes(sampling.logprobs);
  if (of_prompts + n * request.prompts.size() * sure * each > kMaxReplyBytes) {
    refuse(n > 1 ? "n" : "max_tokens");
  }
}

void grow_reply(ByteClaim& claim, uint64_t bytes) {
  if (claim.bytes() + bytes > kMaxReplyBytes) refuse("max_tokens");
  claim.raise_to(claim.bytes() + bytes);
}

}  // namespace lockstep::openai
