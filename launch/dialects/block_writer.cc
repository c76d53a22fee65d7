#include "launch/dialects/block_writer.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

namespace lockstep::dialects {
namespace {

using Kind = Block::Kind;

/// Not the chat's. Kimi's ids repeat once a client shortens its history, and have characters that
/// Anthropic's may not. A model gets the ids that it knows when the calls are sent back.
std::string new_call_id() { return "call_" + openai::new_request_id().substr(0, 24); }

}  // namespace

BlockWriter::BlockWriter(const openai::ParsedRequest& request)
    : streams_(request.stream),
      shows_reasoning_(request.include_reasoning),
      stamps_(request.stamps),
      parser_(request.parser),
      usage_{.prompt_tokens = static_cast<int>(request.prompts.front().tokens.size())} {}

std::string BlockWriter::whole(std::span<const openai::Delivery> choices,
                               size_t /*expected_bytes*/) {
  add(choices.front().output);
  return conclude();
}

std::string BlockWriter::events(const openai::Delivery& delivery) {
  add(delivery.output);
  return std::exchange(events_, {});
}

std::string BlockWriter::last_events() {
  on_end();
  return std::exchange(events_, {});
}

std::string BlockWriter::failure_events(const std::exception& error) {
  on_failure(error);
  return std::exchange(events_, {});
}

void BlockWriter::send(std::string_view type, std::string_view data) {
  events_ += fmt::format("event: {}\ndata: {}\n\n", type, data);
}

void BlockWriter::add(const Output& output) {
  if (!std::exchange(started_, true)) {
    usage_.cached_tokens = output.cached_tokens;
    if (streams_) on_start();
  }
  usage_.completion_tokens += static_cast<int>(output.tokens.size());
  usage_.reasoning_tokens += output.reasoning_tokens;
  ending_ = {.finish_reason = output.finish_reason, .stop_string = output.stop_string};

  const ChatDelta delta = parser_.push(output.text, output.finish_reason);
  // The rest of a call that is open comes before whatever follows it.
  auto call = delta.tool_calls.begin();
  for (; call != delta.tool_calls.end() && calls_.contains(call->index); ++call) {
    grow(calls_[call->index], call->arguments);
  }
  if (shows_reasoning_) add_text(Kind::reasoning, delta.reasoning);
  add_text(Kind::text, delta.content);
  for (; call != delta.tool_calls.end(); ++call) {
    if (calls_.try_emplace(call->index, blocks_.size()).second) {
      open({.kind = Kind::call, .call_id = stamp(stamps_, new_call_id()), .name = call->name});
    }
    grow(calls_[call->index], call->arguments);
  }
  if (output.finish_reason == FinishReason::none) return;

  // Clients look for a text in any answer that has no call.
  const bool cut = output.finish_reason != FinishReason::stop;
  if (blocks_.empty() || (!cut && blocks_.back().kind == Kind::reasoning && blocks_.size() == 1)) {
    open({.kind = Kind::text});
  }
  close(cut);
}

void BlockWriter::add_text(Kind kind, const std::string& piece) {
  if (piece.empty()) return;
  if (blocks_.empty() || blocks_.back().kind != kind) open({.kind = kind});
  grow(blocks_.size() - 1, piece);
}

void BlockWriter::open(Block block) {
  if (!blocks_.empty()) close(/*cut=*/false);
  blocks_.push_back(std::move(block));
  if (streams_) on_open(blocks_.size() - 1);
}

void BlockWriter::grow(size_t index, const std::string& piece) {
  blocks_[index].text += piece;
  if (streams_ && !piece.empty()) on_growth(index, piece);
}

void BlockWriter::close(bool cut) {
  Block& block = blocks_.back();
  block.cut = block.kind == Kind::call ? !Json::accept(block.text) : cut;
  if (streams_) on_close(blocks_.size() - 1);
}

}  // namespace lockstep::dialects
