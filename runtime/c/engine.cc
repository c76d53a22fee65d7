#include <lockstep/engine.h>

#include <atomic>
#include <map>

#include "core/fail.h"
#include "runtime/c/loras.h"
#include "runtime/c/models.h"
#include "runtime/c/requests.h"
#include "runtime/engine/final_outputs.h"
#include "runtime/engine/output_queue.h"

using namespace lockstep;
using namespace lockstep::c;

// NOLINTNEXTLINE(readability-identifier-naming): the C API names it.
struct lockstep_engine {
  explicit lockstep_engine(const lockstep_options& options)
      : host_steps(options.host_steps), engine(engine_options(options)) {
    model.emplace(options, engine.info(), engine.tokenizer());
  }

  bool host_steps;
  BasicOutputQueue<ParsedOutput> output_queue;
  std::optional<LoadedModel> model;
  Engine engine;  // Last, since the callbacks that run as it ends may use the rest.
};

namespace {

/// A chat as the caller gave it, and where its answers have got to.
struct Conversation {
  ChatRequest chat;
  SamplingParams sampling;
  ChatParser fresh;
  std::map<int, ChatParser> parsers;
};

/// A request's `on_output`. It passes outputs to the caller's, or keeps them to be polled.
struct Receiver {
  ParsedOutput parsed(Output output) const {
    if (!conversation) return {std::move(output)};
    ChatParser& parser =
        conversation->parsers.try_emplace(output.choice, conversation->fresh).first->second;
    return parse(std::move(output), parser);
  }

  void operator()(Output output) const {
    if (on_output == nullptr) return keep(std::move(output));
    std::vector<ParsedOutput> one;
    one.push_back(parsed(std::move(output)));
    Store store;
    const Callback callback;
    on_output(describe(std::move(one), store), user);
  }

  // A request may end before its id is known to the thread that submits it. Whichever of these two
  // comes second leaves the queue with nothing to wait for.
  void keep(Output output) const {
    const RequestId id = output.request;
    const bool last = output.last;
    output_queue->put(parsed(std::move(output)));
    if (last && met->exchange(true)) output_queue->forget(id);
  }

  void note_id(RequestId id) const {
    if (on_output != nullptr) return;
    output_queue->expect(id);
    if (met->exchange(true)) output_queue->forget(id);
  }

  BasicOutputQueue<ParsedOutput>* output_queue = nullptr;
  decltype(lockstep_request::on_output) on_output = nullptr;
  void* user = nullptr;
  std::shared_ptr<Conversation> conversation;
  std::shared_ptr<std::atomic<bool>> met = std::make_shared<std::atomic<bool>>();
};

Request request_of(lockstep_engine& engine, const lockstep_request& given) {
  Receiver receiver{&engine.output_queue, given.on_output, given.user};
  Request request;
  request.sampling =
      given.sampling ? sampling_params(given.sampling) : engine.engine.info().default_sampling;
  std::vector<TokenId> tokens = copy(given.tokens, given.token_count, "tokens");
  const int forms = (given.text != nullptr) + (given.chat != nullptr || !tokens.empty()) +
                    (given.float_count > 0);
  if (forms != 1) {
    reject_field("prompt",
                 "the request has {} prompts; give one of text, chat, tokens and "
                 "embeddings",
                 forms);
  }
  if (given.chat != nullptr) {
    const ChatRequest chat = chat_request(given.chat);
    PreparedChat prepared = engine.model->tokenizer().chats.prepare(chat, request.sampling);
    receiver.conversation =
        std::make_shared<Conversation>(Conversation{chat, request.sampling, prepared.parser});
    request = std::move(prepared.request);
  }
  if (given.text != nullptr) tokens = engine.model->tokenizer().text->encode(given.text, true);
  if (!tokens.empty()) request.prompt = std::move(tokens);
  request.prompt_embeds = copy(given.embeddings, given.float_count, "embeddings");
  request.lora = lora_request(given.lora, "lora");
  request.priority = given.priority;
  request.cache_salt = text_or(given.cache_salt);
  for (const lockstep_resumed& each : view(given.resume, given.resume_count, "resume")) {
    request.resume.push_back({each.choice, copy(each.tokens, each.token_count, "resume")});
  }
  request.on_output = std::move(receiver);
  return request;
}

/// The request as a caller would submit it again.
lockstep_request remainder_of(Request request, Store& store) {
  const Receiver* kept = request.on_output.target<Receiver>();
  const Receiver receiver = kept != nullptr ? *kept : Receiver();
  if (receiver.conversation) {
    // What the tools add to the caller's settings is added again when the chat is.
    const std::optional<uint64_t> seed = request.sampling.seed;
    request.sampling = receiver.conversation->sampling;
    request.sampling.seed = seed;
  }
  lockstep_request remainder = describe(std::move(request), store);
  if (receiver.conversation) remainder.chat = describe(receiver.conversation->chat, store);
  remainder.on_output = receiver.on_output;
  remainder.user = receiver.user;
  return remainder;
}

std::vector<ParsedOutput> generate(lockstep_engine& engine, const lockstep_request& given) {
  if (given.on_output != nullptr) {
    reject_field("on_output",
                 "lockstep_engine_generate does not stream; leave out on_output, or "
                 "use lockstep_engine_submit");
  }
  if (Callback::running()) {
    reject("lockstep_engine_generate waits for the engine, so a callback cannot call it");
  }
  std::vector<Request> one;
  const Request& request = one.emplace_back(request_of(engine, given));
  const Receiver receiver = *request.on_output.target<Receiver>();
  FinalOutputs answers(engine.engine, std::move(one));
  while (answers.wait(std::chrono::seconds(engine.host_steps ? 0 : 60)) > 0) {
    if (engine.host_steps) engine.engine.step();
  }
  std::vector<ParsedOutput> outputs;
  for (std::vector<Output>& choices : answers.take()) {
    for (Output& output : choices) {
      if (output.finish_reason == FinishReason::error) fail("{}", output.error);
      outputs.push_back(receiver.parsed(std::move(output)));
    }
  }
  return outputs;
}

template <typename Handle>
auto& engine_of(Handle* engine) {
  return need(engine, "engine").engine;
}

}  // namespace

lockstep_status lockstep_engine_create(const lockstep_options* options, lockstep_engine** engine) {
  return guard([&] {
    auto& out = result(engine, "engine");
    out = new lockstep_engine(read(options, "options"));
  });
}

lockstep_status lockstep_engine_follow(lockstep_engine* engine) {
  return guard([&] { engine_of(engine).follow(); });
}

void lockstep_engine_destroy(lockstep_engine* engine) { delete engine; }

lockstep_status lockstep_engine_info(const lockstep_engine* engine,
                                     const lockstep_model_info** info) {
  return guard([&] {
    auto& out = result(info, "info");
    out = &need(engine, "engine").model->info(engine_of(engine).info());
  });
}

lockstep_status lockstep_engine_tokenizer(const lockstep_engine* engine,
                                          const lockstep_tokenizer** tokenizer) {
  return guard([&] {
    auto& out = result(tokenizer, "tokenizer");
    out = &need(engine, "engine").model->tokenizer();
  });
}

lockstep_status lockstep_engine_generate(lockstep_engine* engine, const lockstep_request* request,
                                         lockstep_output** outputs) {
  return guard([&] {
    auto& out = result(outputs, "outputs");
    Store store;
    out = hand_over(describe(generate(need(engine, "engine"), read(request, "request")), store),
                    store);
  });
}

lockstep_status lockstep_engine_submit(lockstep_engine* engine, const lockstep_request* requests,
                                       size_t count, uint64_t* ids) {
  return guard([&] {
    check_array(requests, count, "requests");
    if (ids != nullptr) std::fill_n(ids, count, 0);
    lockstep_engine& handle = need(engine, "engine");
    std::vector<Request> all;
    std::vector<Receiver> receivers;
    while (all.size() < count) {
      all.push_back(request_of(handle, read(requests, "requests", all.size())));
      receivers.push_back(*all.back().on_output.target<Receiver>());
    }
    const std::vector<RequestId> given = handle.engine.submit(std::move(all));
    for (size_t index = 0; index < count; ++index) receivers[index].note_id(given[index]);
    if (ids != nullptr) std::ranges::copy(given, ids);
  });
}

lockstep_status lockstep_engine_poll(lockstep_engine* engine, uint64_t id, int32_t timeout_ms,
                                     lockstep_output** outputs) {
  return guard([&] {
    auto& out = result(outputs, "outputs");
    if (timeout_ms < 0) {
      reject_field("timeout_ms", "timeout_ms is {}, but must be 0 or more", timeout_ms);
    }
    const auto request = id != 0 ? std::optional(id) : std::nullopt;
    engine_of(engine).poll();  // It holds nothing, but refuses on ranks other than 0.
    auto taken = engine->output_queue.take(request, std::chrono::milliseconds(timeout_ms));
    Store store;
    out = hand_over(describe(std::move(taken), store), store);
  });
}

lockstep_status lockstep_engine_step(lockstep_engine* engine, bool* work_left) {
  return guard([&] {
    auto& out = result(work_left, "work_left");
    if (!need(engine, "engine").host_steps) {
      reject("this engine steps on its own thread; set host_steps to call lockstep_engine_step");
    }
    out = engine->engine.step();
  });
}

lockstep_status lockstep_engine_cancel(lockstep_engine* engine, uint64_t id) {
  return guard([&] { engine_of(engine).cancel(id); });
}

lockstep_status lockstep_engine_extract(lockstep_engine* engine, uint64_t id,
                                        lockstep_request** request) {
  return guard([&] {
    auto& out = result(request, "request");
    if (std::optional<Request> taken = engine_of(engine).extract(id)) {
      engine->output_queue.forget(id);
      Store store;
      const lockstep_request remainder = remainder_of(std::move(*taken), store);
      out = hand_over(&remainder, store);
    }
  });
}

lockstep_status lockstep_engine_export_cache(lockstep_engine* engine,
                                             const lockstep_request* request, char** cache,
                                             size_t* bytes) {
  return guard([&] {
    const auto [out, size] = results(cache, "cache", bytes, "bytes");
    const std::string file =
        engine_of(engine).export_cache(request_of(*engine, read(request, "request")));
    out = hand_over(file);
    size = file.size();
  });
}

lockstep_status lockstep_engine_import_cache(lockstep_engine* engine, const char* cache,
                                             size_t bytes, const lockstep_request* request,
                                             int32_t* imported) {
  return guard([&] {
    auto& out = result(imported, "imported");
    check_array(cache, bytes, "cache");
    const lockstep_request given = read(request, "request");
    const Request owner{.cache_salt = text_or(given.cache_salt),
                        .lora = lora_request(given.lora, "lora")};
    out = engine_of(engine).import_cache({cache, bytes}, owner);
  });
}

lockstep_status lockstep_engine_drain(lockstep_engine* engine) {
  return guard([&] { engine_of(engine).drain(); });
}

lockstep_status lockstep_engine_pause(lockstep_engine* engine, int32_t mode, bool clear_cache) {
  static_assert(static_cast<int>(PauseMode::keep) == LOCKSTEP_PAUSE_KEEP);
  return guard([&] { engine_of(engine).pause(static_cast<PauseMode>(mode), clear_cache); });
}

lockstep_status lockstep_engine_resume(lockstep_engine* engine) {
  return guard([&] { engine_of(engine).resume(); });
}

lockstep_status lockstep_engine_reset_prefix_cache(lockstep_engine* engine,
                                                   bool reset_running_requests) {
  return guard([&] { engine_of(engine).reset_prefix_cache(reset_running_requests); });
}

lockstep_status lockstep_engine_sleep(lockstep_engine* engine, int32_t level, int32_t mode) {
  return guard([&] { engine_of(engine).sleep(level, static_cast<PauseMode>(mode)); });
}

lockstep_status lockstep_engine_wake_up(lockstep_engine* engine, const char* const* tags,
                                        size_t tag_count) {
  return guard([&] {
    std::vector<std::string> all;
    for (const char* tag : view(tags, tag_count, "tags")) all.emplace_back(&need(tag, "tags"));
    engine_of(engine).wake_up(all);
  });
}

lockstep_status lockstep_engine_update_weights_from_disk(lockstep_engine* engine,
                                                         const char* model_path) {
  return guard(
      [&] { engine_of(engine).update_weights_from_disk(&need(model_path, "model_path")); });
}

lockstep_status lockstep_engine_update_weights(lockstep_engine* engine,
                                               const lockstep_named_tensor* tensors, size_t count) {
  return guard([&] {
    std::vector<NamedTensor> all;
    for (const auto& [name, tensor] : view(tensors, count, "tensors"))
      all.push_back({&need(name, "tensors"), tensor});
    engine_of(engine).update_weights(all);
  });
}

lockstep_status lockstep_engine_load_lora(lockstep_engine* engine, const lockstep_lora* lora) {
  return guard([&] { engine_of(engine).load_lora(lora_request(&need(lora, "lora"), "lora")); });
}

lockstep_status lockstep_engine_unload_lora(lockstep_engine* engine, const char* name) {
  return guard([&] { engine_of(engine).unload_lora(&need(name, "name")); });
}

lockstep_status lockstep_engine_loras(const lockstep_engine* engine, lockstep_lora_info** loras) {
  return guard([&] {
    auto& out = result(loras, "loras");
    Store store;
    out = hand_over(describe(engine_of(engine).loras(), store), store);
  });
}

lockstep_status lockstep_engine_stats(const lockstep_engine* engine, lockstep_stats** stats) {
  return guard([&] {
    auto& out = result(stats, "stats");
    const EngineStats now = engine_of(engine).stats();
    Store store;
    const lockstep_stats described{.size = sizeof(lockstep_stats),
                                   .running = now.running,
                                   .waiting = now.waiting,
                                   .used_blocks = now.used_blocks,
                                   .cached_blocks = now.cached_blocks,
                                   .free_blocks = now.free_blocks,
                                   .waiting_tokens = now.waiting_tokens,
                                   .preemptions = now.preemptions,
                                   .step_seconds = now.step_seconds,
                                   .failure = store.text_or_null(now.failure),
                                   .paused = now.paused,
                                   .sleeping = now.sleeping,
                                   .lacks_weights = now.lacks_weights};
    out = hand_over(&described, store);
  });
}

lockstep_status lockstep_engine_metrics(const lockstep_engine* engine, char** text) {
  return guard([&] {
    auto& out = result(text, "text");
    out = hand_over(engine_of(engine).metrics());
  });
}

lockstep_status lockstep_engine_cached_tokens(const lockstep_engine* engine,
                                              const lockstep_token* tokens, size_t token_count,
                                              const char* cache_salt, int32_t* cached) {
  return guard([&] {
    auto& out = result(cached, "cached");
    out = engine_of(engine).cached_tokens(view(tokens, token_count, "tokens"), text_or(cache_salt));
  });
}

lockstep_status lockstep_engine_room_to_answer(const lockstep_engine* engine, size_t prompt_tokens,
                                               int32_t* room) {
  return guard([&] {
    auto& out = result(room, "room");
    out = engine_of(engine).room_to_answer(std::min<size_t>(prompt_tokens, INT32_MAX));
  });
}

lockstep_status lockstep_engine_measure_roofline(lockstep_engine* engine,
                                                 lockstep_roofline** roofline) {
  return guard([&] {
    auto& out = result(roofline, "roofline");
    const Roofline measured = engine_of(engine).measure_roofline();
    Store store;
    const lockstep_roofline described{.size = sizeof(lockstep_roofline),
                                      .layer_flops_per_token = measured.layer_flops_per_token,
                                      .logit_flops_per_row = measured.logit_flops_per_row,
                                      .attention_flops_per_key = measured.attention_flops_per_key,
                                      .weight_bytes_per_step = measured.weight_bytes_per_step,
                                      .cache_bytes_per_key = measured.cache_bytes_per_key,
                                      .peak_flops_per_second = measured.peak_flops_per_second,
                                      .peak_bytes_per_second = measured.peak_bytes_per_second};
    out = hand_over(&described, store);
  });
}
