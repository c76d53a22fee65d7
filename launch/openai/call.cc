#include "launch/openai/call.h"

#include <algorithm>
#include <random>
#include <utility>

#include "core/fail.h"
#include "launch/openai/mailbox.h"
#include "launch/openai/reply_writer.h"
#include "launch/openai/request.h"

namespace lockstep::openai {
namespace {

/// Enough to fill a write, and little enough that one stream's backlog holds up no other.
constexpr size_t kEventBytesAtOnce = size_t{16} << 10;

std::optional<Reply> failure_of(const Output& output) {
  if (output.finish_reason == FinishReason::error) {
    return error_reply(Error(ErrorCode::failed, output.error));
  }
  if (output.finish_reason == FinishReason::cancelled) {
    return error_reply(Error(ErrorCode::unavailable, "the engine stopped before it could answer"));
  }
  return std::nullopt;
}

std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

std::vector<Request> engine_requests(const ParsedRequest& parsed,
                                     const std::shared_ptr<Mailbox>& mailbox) {
  std::vector<Request> requests;
  requests.reserve(parsed.prompts.size());
  for (size_t i = 0; i < parsed.prompts.size(); ++i) {
    if (parsed.prompts[i].finished) continue;
    requests.push_back({.prompt = parsed.prompts[i].tokens,
                        .sampling = parsed.sampling,
                        .priority = parsed.priority,
                        .cache_salt = parsed.cache_salt,
                        .resume = parsed.prompts[i].resume});
    requests.back().on_output = [mailbox, i](Output output) { mailbox->put(i, std::move(output)); };
  }
  return requests;
}

}  // namespace

std::optional<Route> route_of(std::string_view path) {
  if (path == "/v1/completions") return Route::completions;
  if (path == "/v1/chat/completions") return Route::chat;
  return std::nullopt;
}

std::string new_request_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

Model model_of(const Engine& engine, const ChatParsers& parsers) {
  Model model{.info = engine.info(), .tokenizer = engine.tokenizer()};
  if (model.tokenizer) model.chat.emplace(model.tokenizer, parsers);
  model.room_to_answer = [&engine](size_t tokens) { return engine.room_to_answer(tokens); };
  return model;
}

struct Call::State {
  State(Engine& engine, const Model& model, const Fields& body, CallOptions options)
      : engine(engine),
        body(body),
        request(parse_request(model, options.route, body)),
        writer(model, request, options.request_id),
        mailbox(
            std::make_shared<Mailbox>(std::ranges::count(request.prompts, false, &Prompt::finished),
                                      request.stream, std::move(options.on_ready))) {}

  Engine& engine;
  std::optional<Fields> body;  ///< Until the request is submitted.
  ParsedRequest request;
  ReplyWriter writer;
  std::shared_ptr<Mailbox> mailbox;  ///< The engine holds it until each prompt's last output.
  std::vector<RequestId> submitted;
  size_t prompts_streamed = 0;
  std::optional<int> stream_status;
};

Call::Call(Engine& engine, const Model& model, const Json& body, CallOptions options) {
  const Fields fields(body);
  if (!options.allow_stream && fields.flag("stream").value_or(false)) {
    reject_field("stream", "stream is true, but a batch cannot stream; leave it out");
  }
  state_ = std::make_unique<State>(engine, model, fields, std::move(options));
}

bool Call::constrained() const {
  const StructuredOutputs& form = state_->request.sampling.structured_outputs;
  return !form.json.empty() || form.json_object || !form.regex.empty() || !form.choice.empty();
}

void Call::submit() {
  const Fields body = std::exchange(state_->body, std::nullopt).value();
  try {
    state_->submitted = state_->engine.submit(engine_requests(state_->request, state_->mailbox));
  } catch (const Error& error) {
    throw as_sent(error, state_->request.route, body);
  }
}

Call::~Call() {
  state_->mailbox->close();
  if (state_->mailbox->complete()) return;
  for (const RequestId id : state_->submitted) state_->engine.cancel(id);
}

bool Call::streams() const { return state_->request.stream; }

bool Call::carries_prompt() const {
  const ParsedRequest& request = state_->request;
  return request.echo || request.prompt_logprobs;
}

bool Call::ready() const { return !state_->stream_status && state_->mailbox->ready(); }

Reply Call::reply() {
  std::vector<Delivery> choices;
  while (std::optional<Delivery> choice = state_->mailbox->take()) {
    if (std::optional<Reply> failure = failure_of(choice->output)) return std::move(*failure);
    choices.push_back(std::move(*choice));
  }
  return {.body = state_->writer.whole(choices)};
}

std::string Call::next_events() {
  State& state = *state_;
  std::string events;
  while (!state.stream_status && events.size() < kEventBytesAtOnce) {
    const std::optional<Delivery> delivery = state.mailbox->take();
    if (!delivery) break;
    const std::optional<Reply> failure = failure_of(delivery->output);
    events += event(failure ? failure->body : state.writer.chunk(*delivery));
    if (delivery->output.last) ++state.prompts_streamed;
    if (!failure && state.prompts_streamed < state.submitted.size()) continue;

    if (!failure && state.request.include_usage) events += event(state.writer.usage_chunk());
    events += event("[DONE]");
    state.stream_status = failure ? failure->status : 200;
  }
  return events;
}

std::optional<int> Call::stream_status() const { return state_->stream_status; }

Usage Call::usage() const { return state_->writer.usage(); }

}  // namespace lockstep::openai
