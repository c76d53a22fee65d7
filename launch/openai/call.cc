#include "launch/openai/call.h"

#include <xxhash.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "launch/openai/output_collector.h"
#include "launch/openai/request.h"

namespace lockstep::openai {
namespace {

/// Enough to fill a write, and little enough that one stream's backlog holds up no other.
constexpr size_t kEventBytesAtOnce = size_t{16} << 10;

/// The next delivery, if there is one. Throws if it, or an earlier one, tells of a failure.
std::optional<Delivery> take_from(OutputCollector& collector, const CallOptions& options) {
  std::optional<Delivery> delivery = collector.take();
  const FinishReason reason = delivery ? delivery->output.finish_reason : FinishReason::none;
  if (reason == FinishReason::error) throw Error(ErrorCode::failed, delivery->output.error);
  if (reason == FinishReason::cancelled && !options.tells_abort) {
    throw Refusal(503, "aborted", "the engine was paused or stopped before it could answer");
  }
  return delivery;
}

std::vector<Request> engine_requests(const ParsedRequest& parsed, const CallOptions& options,
                                     const std::shared_ptr<OutputCollector>& collector) {
  std::vector<Request> requests;
  const std::string salt = salt_under(options.key, parsed.cache_salt);
  requests.reserve(parsed.prompts.size());
  for (size_t i = 0; i < parsed.prompts.size(); ++i) {
    if (parsed.prompts[i].finished) continue;
    requests.push_back({.prompt = parsed.prompts[i].tokens,
                        .sampling = parsed.sampling,
                        .priority = parsed.priority,
                        .cache_salt = salt,
                        .resume = parsed.prompts[i].resume,
                        .abandoned = options.abandoned});
    requests.back().fingerprint = parsed.fingerprint;
    requests.back().lora = parsed.lora;
    if (parsed.prompts[i].seed) requests.back().sampling.seed = parsed.prompts[i].seed;
    requests.back().on_output = [collector, i](Output output) {
      collector->put(i, std::move(output));
    };
  }
  return requests;
}

}  // namespace

// Hashed to keep within the engine's limit, which is left to refuse a salt that is past it.
std::string salt_under(std::optional<size_t> key, const std::string& salt) {
  if (!key || salt.size() > Request::kLongestCacheSalt) return salt;
  const XXH128_hash_t hash = XXH3_128bits(salt.data(), salt.size());
  return fmt::format("{}:{:016x}{:016x}", *key, hash.high64, hash.low64);
}

std::string describe_usage(const Usage& usage) {
  if (usage.prompt_tokens == 0) return {};
  return fmt::format("; tokens: {} prompt, {} cached, {} generated", usage.prompt_tokens,
                     usage.cached_tokens, usage.completion_tokens);
}

Model model_of(const Engine& engine, const ChatParsers& parsers) {
  Model model{.info = engine.info(), .tokenizer = engine.tokenizer()};
  if (model.tokenizer) model.chat.emplace(model.tokenizer, parsers);
  model.room_to_answer = [&engine](size_t tokens) { return engine.room_to_answer(tokens); };
  model.fingerprint = [&engine] { return engine.info().fingerprint; };
  model.loras = [&engine] { return engine.loras(); };
  return model;
}

struct Call::State {
  State(Engine& engine, const Model& model, const Fields& body, CallOptions given)
      : engine(engine),
        options(std::move(given)),
        reader(options.dialect.reader(body)),
        request(reader->parse(model)),
        writer(reader->writer(model, request, options.request_id)),
        collector(std::make_shared<OutputCollector>(engine, request, options.replies,
                                                    options.on_ready)) {}

  Engine& engine;
  CallOptions options;
  std::unique_ptr<Reader> reader;  ///< Until the request is submitted.
  ParsedRequest request;
  std::unique_ptr<Writer> writer;
  std::shared_ptr<OutputCollector>
      collector;  ///< The engine holds it until each prompt's last output.
  std::vector<RequestId> submitted;
  size_t prompts_streamed = 0;
  std::optional<Reply> stream_end;
};

Call::Call(Engine& engine, const Model& model, const Json& body, CallOptions options) {
  const Fields fields(body);
  if (!options.allow_stream && fields.flag("stream", false)) {
    reject_field("stream", "stream is true, but a batch cannot stream; leave it out");
  }
  state_ = std::make_unique<State>(engine, model, fields, std::move(options));
}

bool Call::constrained() const { return state_->request.constrained(); }

void Call::submit() {
  const std::unique_ptr<Reader> reader = std::move(state_->reader);
  try {
    state_->submitted =
        state_->engine.submit(engine_requests(state_->request, state_->options, state_->collector));
    if (streams()) state_->collector->expect(state_->submitted);
  } catch (const Error& error) {
    reader->blame(error);
  }
}

std::vector<Request> Call::lookups() const {
  std::vector<Request> requests = engine_requests(state_->request, state_->options, nullptr);
  for (Request& request : requests) {
    request = {.prompt = std::move(request.prompt),
               .cache_salt = std::move(request.cache_salt),
               .lora = std::move(request.lora)};
  }
  return requests;
}

Call::~Call() {
  state_->collector->close();
  if (state_->collector->complete()) return;
  for (const RequestId id : state_->submitted) state_->engine.cancel(id);
}

bool Call::streams() const { return state_->request.stream; }

bool Call::carries_prompt() const {
  const ParsedRequest& request = state_->request;
  return request.echo || request.prompt_logprobs || state_->writer->repeats_much();
}

uint64_t Call::reply_bytes() const { return state_->collector->bytes(); }

bool Call::ready() const { return !state_->stream_end && state_->collector->ready(); }

Reply Call::reply() {
  try {
    std::vector<Delivery> choices;
    while (auto choice = take_from(*state_->collector, state_->options))
      choices.push_back(std::move(*choice));
    return {.body = state_->writer->whole(choices, reply_bytes())};
  } catch (const std::exception& error) {
    return state_->options.dialect.error_reply(error);
  }
}

std::string Call::next_events() {
  State& state = *state_;
  std::string events;
  try {
    while (!state.stream_end && events.size() < kEventBytesAtOnce) {
      const std::optional<Delivery> delivery = take_from(*state.collector, state.options);
      if (!delivery) break;
      events += state.writer->events(*delivery);
      if (!delivery->output.last || ++state.prompts_streamed < state.submitted.size()) continue;
      events += state.writer->last_events();
      state.stream_end.emplace();
    }
  } catch (const std::exception& error) {
    state.stream_end = state.options.dialect.error_reply(error);
    events += state.writer->failure_events(error);
  }
  return events;
}

const std::optional<Reply>& Call::stream_end() const { return state_->stream_end; }

Usage Call::usage() const { return state_->writer->usage(); }

}  // namespace lockstep::openai
