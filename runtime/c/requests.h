#pragma once

// Requests and outputs, between their C and C++ forms.

#include <lockstep/chat.h>
#include <lockstep/request.h>

#include "runtime/c/boundary.h"

namespace lockstep::c {

SamplingParams sampling_params(const lockstep_sampling* sampling);
ChatRequest chat_request(const lockstep_chat* chat);

const lockstep_sampling* describe(const SamplingParams& sampling, Store& store);
const lockstep_chat* describe(const ChatRequest& chat, Store& store);
const lockstep_logprobs* describe(std::span<const PositionLogprobs> positions, Store& store);
/// It has neither `chat` nor `on_output`.
lockstep_request describe(Request request, Store& store);

/// An output whose text has been taken apart, if it answers a chat.
struct ParsedOutput : Output {
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
  bool called = false;
};

ParsedOutput parse(Output output, ChatParser& parser);
const lockstep_output* describe(std::vector<ParsedOutput> outputs, Store& store);

}  // namespace lockstep::c
