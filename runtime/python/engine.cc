#include "runtime/python/engine.h"

#include <lockstep/engine.h>
#include <unistd.h>

#include <functional>
#include <mutex>
#include <thread>

#include "core/fail.h"
#include "runtime/engine/final_outputs.h"
#include "runtime/python/controls.h"
#include "runtime/python/job.h"
#include "runtime/python/requests.h"
#include "runtime/python/stream.h"

namespace lockstep::python {
namespace {

namespace nb = nanobind;

/// How long Ctrl-C may have to wait.
constexpr std::chrono::milliseconds kSignalInterval{50};

template <typename Work>
auto without_gil(Work work) {
  const nb::gil_scoped_release release;
  return work();
}

/// Holds the library's messages until a Python thread passes them on. The library's own threads
/// never take the GIL, so they can neither deadlock with its holder nor outlive the interpreter.
class Log {
 public:
  void put(LogLevel level, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    messages_.emplace_back(level, message);
  }

  /// Also runs Python's signal handlers, and throws what they raise.
  void pass_on() {
    std::unique_lock lock(mutex_);
    const auto messages = std::exchange(messages_, {});
    lock.unlock();
    for (const auto& [level, message] : messages) {
      const nb::object logger = nb::module_::import_("logging").attr("getLogger")("lockstep");
      logger.attr("log")(10 * (static_cast<int>(level) + 1), "%s", to_str(message));
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<LogLevel, std::string>> messages_;
};

class PythonEngine {
 public:
  PythonEngine(const nb::dict& flags, nb::handle on_download) {
    const Arguments given(flags);
    EngineOptions options = read_options(given);
    options.job = to_job(flags["job"]);
    const ChatParsers parsers{given.text("tool_call_parser"), given.text("reasoning_parser")};
    parsers.check();
    options.log = [log = log_](LogLevel level, std::string_view text) { log->put(level, text); };
    // The library may wrap an exception in its own, so the caller's is kept here.
    std::exception_ptr raised;
    options.progress = [&, caller = std::this_thread::get_id()](std::string_view file,
                                                                uint64_t done, uint64_t total) {
      if (std::this_thread::get_id() != caller) return;
      const nb::gil_scoped_acquire acquire;
      try {
        on_download(to_str(file), done, total);
        log_->pass_on();
      } catch (const nb::python_error&) {
        raised = std::current_exception();
        fail("the download was interrupted");
      }
    };
    try {
      engine_ = without_gil([&] { return std::make_unique<Engine>(options); });
    } catch (const Error&) {
      if (!raised) throw;
    }
    if (raised) std::rethrow_exception(raised);
    log_->pass_on();
    if (engine_->tokenizer()) chats_.emplace(engine_->tokenizer(), parsers);
  }

  ~PythonEngine() {
    // A forked child has none of the engine's threads, so it cannot stop them.
    if (getpid() != owner_) static_cast<void>(engine_.release());  // NOLINT(bugprone-unused-*)
  }
  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;

  /// For each request, its prompt's tokens and its choices. `on_progress` gets how many are done.
  nb::list generate(const nb::list& given, nb::handle on_progress) {
    std::vector<Request> requests;
    std::vector<std::optional<ChatParser>> parsers;
    nb::list prompts;
    for (const nb::handle each : given) {
      requests.push_back(read_request(Arguments(nb::cast<nb::dict>(each)), parsers.emplace_back()));
      prompts.append(to_list(requests.back().prompt));
      log_->pass_on();
    }
    std::optional<FinalOutputs> answers;
    without_gil([&] { answers.emplace(engine(), std::move(requests)); });
    for (size_t left = parsers.size(); left > 0;) {
      left = without_gil([&] { return answers->wait(kSignalInterval); });
      log_->pass_on();
      on_progress(parsers.size() - left);
    }
    nb::list results;
    for (const std::vector<Output>& answer : answers->take()) {
      const size_t index = results.size();
      nb::list choices;
      for (const Output& output : answer) {
        if (output.finish_reason == FinishReason::error) fail("prompt {}: {}", index, output.error);
        std::optional<ChatParser> parser = parsers[index];
        choices.append(to_dict(output, parser ? &*parser : nullptr));
      }
      results.append(nb::make_tuple(prompts[index], choices));
    }
    return results;
  }

  /// Gives the prompt's tokens.
  nb::list submit(Stream& stream, const nb::dict& given) {
    std::optional<ChatParser> parser;
    Request request = read_request(Arguments(given), parser);
    nb::list prompt = to_list(request.prompt);
    stream.submit(engine(), std::move(request), parser);
    return prompt;
  }

  nb::list take(Stream& stream) {
    log_->pass_on();
    return stream.take();
  }

  nb::bytes export_cache(const nb::dict& given) const {
    std::optional<ChatParser> parser;
    const Request request = read_request(Arguments(given), parser);
    const std::string file = without_gil([&] { return engine().export_cache(request); });
    return nb::bytes(file.data(), file.size());
  }

  int import_cache(const nb::bytes& cache, const nb::dict& given) const {
    std::optional<ChatParser> parser;
    const Request request = read_request(Arguments(given), parser);
    const std::string_view file(cache.c_str(), cache.size());
    return without_gil([&] { return engine().import_cache(file, request); });
  }

  Engine& engine() const {
    if (getpid() != owner_) {
      fail("this LLM was made before the process forked; make a new one in the child");
    }
    return *engine_;
  }

  /// For a call that waits for the engine.
  void control(const std::function<void(Engine&)>& call) const {
    without_gil([&] { call(engine()); });
    log_->pass_on();
  }

  const Tokenizer& tokenizer() const {
    require_tokenizer();
    return *engine_->tokenizer();
  }

  std::vector<TokenId> encode(const std::string& text, bool add_special_tokens) const {
    return without_gil([&] { return tokenizer().encode(text, add_special_tokens); });
  }

 private:
  void require_tokenizer() const {
    if (!chats_) reject("there is no tokenizer with skip_tokenizer_init; pass prompt_token_ids");
  }

  Request read_request(Arguments given, std::optional<ChatParser>& parser) const {
    Request request;
    request.sampling = read_sampling(given);
    const int hidden_size = engine().info().hidden_size;
    if (given.has("messages")) {
      require_tokenizer();
      const ChatRequest chat = read_chat(given);
      PreparedChat prepared = without_gil([&] { return chats_->prepare(chat, request.sampling); });
      request = std::move(prepared.request);
      parser = prepared.parser;
    } else if (given.has("prompt_embeds")) {
      request.prompt_embeds = read_embeddings(given, hidden_size);
    } else if (given.has("prompt_token_ids")) {
      request.prompt = given.integers("prompt_token_ids");
    } else {
      request.prompt = encode(given.text("prompt"), true);
    }
    request.lora = read_lora(given);
    request.priority = given.integer("priority");
    request.cache_salt = given.text("cache_salt");
    // As in vLLM, an answer ends with the context, where a server would refuse the request.
    const int room =
        engine().room_to_answer(request.prompt.size() + request.prompt_embeds.size() / hidden_size);
    if (room > 0 && request.sampling.max_tokens > room) request.sampling.max_tokens = room;
    return request;
  }

  pid_t owner_ = getpid();
  std::shared_ptr<Log> log_ = std::make_shared<Log>();
  std::unique_ptr<Engine> engine_;
  std::optional<ChatFormat> chats_;
};

void bind_controls(nb::class_<PythonEngine>& type) {
  using Self = const PythonEngine&;
  type.def("fingerprint", [](Self self) { return to_str(self.engine().info().fingerprint); })
      .def("route_shape",
           [](Self self) {
             const ModelInfo& info = self.engine().info();
             return nb::make_tuple(info.routed_layers, info.experts_per_token, info.num_experts);
           })
      .def("is_paused", [](Self self) { return self.engine().stats().paused; })
      .def("is_sleeping", [](Self self) { return self.engine().stats().sleeping; })
      .def("pause",
           [](Self self, const nb::dict& fields) {
             const Arguments given(fields);
             self.control([mode = read_pause_mode(given), clears = given.flag("clear_cache")](
                              Engine& engine) { engine.pause(mode, clears); });
           })
      .def("resume", [](Self self) { self.control(&Engine::resume); })
      .def("reset_prefix_cache",
           [](Self self, bool running) {
             self.control([=](Engine& engine) { engine.reset_prefix_cache(running); });
           })
      .def("sleep",
           [](Self self, const nb::dict& fields) {
             const Arguments given(fields);
             self.control([level = given.integer("level"), mode = read_pause_mode(given)](
                              Engine& engine) { engine.sleep(level, mode); });
           })
      .def("wake_up",
           [](Self self, const nb::dict& fields) {
             self.control([tags = Arguments(fields).texts("tags")](Engine& engine) {
               engine.wake_up(tags);
             });
           })
      .def("update_weights",
           [](Self self, const nb::list& pairs) {
             const GivenWeights given(pairs);
             self.control([&](Engine& engine) { engine.update_weights(given.tensors()); });
           })
      .def("update_weights_from_disk", [](Self self, const nb::dict& fields) {
        self.control([path = Arguments(fields).text("model_path")](Engine& engine) {
          engine.update_weights_from_disk(path);
        });
      });
}

}  // namespace

void bind_engine(nb::module_& module) {
  using Self = const PythonEngine&;
  nb::class_<PythonEngine> type(module, "Engine");
  bind_controls(type);
  type.def(nb::init<const nb::dict&, nb::handle>())
      .def("generate", &PythonEngine::generate)
      .def("submit", &PythonEngine::submit)
      .def("take", &PythonEngine::take)
      .def("follow", [](Self self) { without_gil([&] { self.engine().follow(); }); })
      .def("export_cache", &PythonEngine::export_cache)
      .def("import_cache", &PythonEngine::import_cache)
      .def("abort", [](Self self, Stream& stream) { stream.abort(self.engine()); })
      .def("default_sampling",
           [](Self self) { return to_dict(self.engine().info().default_sampling); })
      .def("load_lora",
           [](Self self, const nb::dict& fields) {
             const LoraRequest lora = read_lora(Arguments(fields));
             without_gil([&] { self.engine().load_lora(lora); });
           })
      .def("unload_lora",
           [](Self self, const nb::dict& fields) {
             const std::string name = Arguments(fields).text("lora_name");
             without_gil([&] { self.engine().unload_lora(name); });
           })
      .def("loras",
           [](Self self) {
             nb::list all;
             for (const LoraInfo& lora : self.engine().loras())
               all.append(nb::make_tuple(to_str(lora.name), static_cast<uint64_t>(lora.id),
                                         to_str(lora.path)));
             return all;
           })
      .def("metrics", [](Self self) { return to_str(self.engine().metrics()); })
      .def("encode",
           [](Self self, const nb::dict& fields) {
             const Arguments given(fields);
             return to_list(self.encode(given.text("text"), given.flag("add_special_tokens")));
           })
      .def("render_chat",
           [](Self self, const nb::dict& fields) {
             return to_str(self.tokenizer().render_chat(read_chat(Arguments(fields)).chat));
           })
      .def("encode_chat",
           [](Self self, const nb::dict& fields) {
             return to_list(self.tokenizer().encode_chat(read_chat(Arguments(fields)).chat));
           })
      .def("decode",
           [](Self self, const nb::dict& fields) {
             const Arguments given(fields);
             return to_str(self.tokenizer().decode(given.integers("token_ids"),
                                                   given.flag("skip_special_tokens")));
           })
      .def("token_text",
           [](Self self, TokenId token) { return to_str(self.tokenizer().token_bytes(token)); });
}

}  // namespace lockstep::python
