#pragma once

#include <lockstep/error.h>
#include <lockstep/export.h>
#include <lockstep/model_info.h>
#include <lockstep/options.h>
#include <lockstep/request.h>
#include <lockstep/tokenizer.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

/// A request that is too long for the context, or for the whole cache. A shorter one may pass.
class LOCKSTEP_API ContextLengthError : public Error {
 public:
  ContextLengthError(const std::string& message, std::string param)
      : Error(ErrorCode::invalid_argument, message, std::move(param)) {}
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_blocks = 0;    ///< Held by live requests.
  int cached_blocks = 0;  ///< Kept only for their prefix.
  int free_blocks = 0;
  uint64_t preemptions = 0;
  double step_seconds = 0;      ///< How long the current step has run; 0 when idle.
  std::string failure;          ///< Why the engine stopped, if it did.
  uint64_t waiting_tokens = 0;  ///< What the waiting requests have to compute, before prefix hits.
  bool paused = false;
  bool sleeping = false;
  /// After a sleep at level 2, or an update that failed, until a whole update succeeds.
  bool lacks_weights = false;
};

/// The least work that the model's arithmetic needs, and what the machine can do, over all ranks.
struct Roofline {
  double layer_flops_per_token = 0;  ///< In the layers' matmuls.
  double logit_flops_per_row = 0;
  double attention_flops_per_key = 0;  ///< For one query.
  double weight_bytes_per_step = 0;
  double cache_bytes_per_key = 0;
  double peak_flops_per_second = 0;
  double peak_bytes_per_second = 0;
};

/// What a pause does with the requests that are unfinished.
enum class PauseMode {
  abort,  ///< Cancels them.
  wait,   ///< Lets them finish first.
  keep,   ///< Stops them where they are. They go on later, with the weights that serve by then.
};

/// A weight, by its name in the checkpoint. It may have any strides, and be on the host or a GPU.
struct NamedTensor {
  std::string name;
  const void* dl_tensor = nullptr;  ///< A `DLTensor`, as in DLPack's `dlpack.h`.
};

/// Decodes one model. Every process of the job constructs it; then rank 0 submits requests, from
/// any thread, and the others call `follow`.
class LOCKSTEP_API Engine {
 public:
  /// Loads the model. If any rank cannot, all throw the same `Error`.
  explicit Engine(const EngineOptions& options);
  /// Cancels what is unfinished, and lets the other ranks go. A callback must not do this.
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// On ranks other than 0: computes until rank 0 destroys its engine.
  void follow();

  /// The fingerprint, end tokens and default sampling are known only on rank 0. An update of the
  /// weights leaves the result as it is, so ask again for the new fingerprint.
  const ModelInfo& info() const;
  /// Null with `skip_tokenizer_init`, and on ranks other than 0.
  std::shared_ptr<const Tokenizer> tokenizer() const;

  /// The largest `max_tokens` that the context and the pool allow after such a prompt, or 0.
  int room_to_answer(size_t prompt_tokens) const;

  /// How many of the prompt's tokens would come from the prefix cache now. It waits for no step.
  int cached_tokens(std::span<const TokenId> prompt, std::string_view cache_salt = {}) const;
  /// The same, under the loaded adapter of this name.
  int cached_tokens(std::span<const TokenId> prompt, std::string_view cache_salt,
                    std::string_view lora_name) const;

  /// Queues a request, or throws `Error` with the field at fault. A schema or pattern that is new
  /// is compiled here, on the caller's thread.
  RequestId submit(Request request);
  /// Queues all of them for the same step, or throws and queues none. They count as one client, and
  /// share one client's part of the seats.
  std::vector<RequestId> submit(std::vector<Request> requests);
  /// Stops a request within a step. An id that has finished is ignored.
  void cancel(RequestId request);
  /// For a request whose outputs are not being read. While paused it takes no seat, and is the
  /// first to lose its blocks. Steps that are under way still give it outputs.
  void set_paused(RequestId request, bool paused);
  /// Refuses new requests, and waits for the accepted ones to finish, paused or not. Without
  /// `own_thread`, it steps until they have.
  void drain();

  /// Takes the outputs of all requests that have no callback, each one's in order. If there are
  /// none yet, it waits for one, for at most `timeout`.
  std::vector<Output> poll(std::chrono::milliseconds timeout = {});
  /// The same, for one request. It does not wait for one that has ended or been extracted.
  std::vector<Output> poll(RequestId request, std::chrono::milliseconds timeout = {});

  /// Without `own_thread`: runs one step and its callbacks, and says whether work is left that is
  /// not paused. If a rank fails, every request ends with an error, and this throws.
  bool step();

  /// Takes an unfinished request out, between two steps; nothing if it has finished. It gets no
  /// more outputs here. Any engine with the same model goes on with it from where it stopped.
  std::optional<Request> extract(RequestId request);

  /// What the prefix cache holds of a request's prompt and of any answer that it resumes, under its
  /// salt and adapter. The bytes are a safetensors file, and the same for any ranks and stages.
  std::string export_cache(const Request& request);
  /// Puts such a file in the prefix cache, and returns its number of tokens. The request gives the
  /// salt and the adapter, which must be the export's. If this throws, nothing was imported:
  /// `overloaded` means that running requests leave too few blocks.
  int import_cache(std::string_view cache, const Request& request = {});

  /// Reads an adapter on the caller's thread, and gives it to all ranks between two steps. If this
  /// throws, nothing has changed. A name that is taken needs `load_inplace`.
  LoraInfo load_lora(const LoraRequest& lora);
  /// Requests that were submitted with it still finish. Throws `UnknownLoraError`.
  void unload_lora(std::string_view name);
  /// By name. It waits for no step.
  std::vector<LoraInfo> loras() const;

  /// Returns once no step runs. Requests that come later wait for `resume`. With `clear_cache`,
  /// as `reset_prefix_cache(true)`.
  void pause(PauseMode mode = PauseMode::abort, bool clear_cache = true);
  void resume();
  /// Forgets every cached prefix. With `reset_running_requests`, unfinished requests give up their
  /// blocks too, and compute them again.
  void reset_prefix_cache(bool reset_running_requests = false);
  /// Stops as `pause` does, until `wake_up`. Levels 1 and 2 give back the memory of the cache and
  /// the weights. After level 2 the weights must come from an update.
  void sleep(int level = 1, PauseMode mode = PauseMode::abort);
  /// Wakes "weights", "kv_cache" or "scheduling", or with no tags all. Steps run once the first two
  /// are awake. If the memory is not to be had, this throws, and may be called again.
  void wake_up(const std::vector<std::string>& tags = {});

  /// Replaces the weights with those of a folder that all ranks see, and empties the cache. Unless
  /// the engine is paused or asleep, unfinished requests first finish with the old weights. If a
  /// name, shape or type is wrong, this throws `invalid_argument` and changes nothing. After
  /// `failed`, requests are refused until all weights have been replaced.
  void update_weights_from_disk(const std::string& model_path);
  /// The same, with some or all of the tensors, which are copied.
  void update_weights(std::span<const NamedTensor> tensors);

  EngineStats stats() const;
  /// All metrics, in Prometheus's text format.
  std::string metrics() const;
  /// Measures the machine on all ranks at once, between two steps. Takes a second or two.
  Roofline measure_roofline();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
