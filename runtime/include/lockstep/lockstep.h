/* Lockstep's C API. These rules hold throughout.
 *
 * Errors   A function returns LOCKSTEP_OK, which is 0, or sets its results to null or 0 and leaves
 *          a message for lockstep_last_error. No pointer may be null unless its comment says so.
 * Structs  Set `size` to the struct's sizeof, and leave at 0 what you don't need: 0 is always the
 *          default. A struct with a `size` may gain fields. One without never changes.
 * Memory   Input is copied. A `T**` result is yours, for lockstep_free or the handle's _destroy. A
 *          `const T**` result belongs to the handle. A callback's arguments last until it returns.
 * Lists    You pass an array and a count. The library links structs that may grow through `next`.
 * Text     UTF-8, ended by a NUL. Text that may hold a NUL has its length too.
 * Threads  Any thread may call anything at any time, but for a parser and the _destroy functions.
 */
#ifndef LOCKSTEP_LOCKSTEP_H
#define LOCKSTEP_LOCKSTEP_H

#include <lockstep/export.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming): this is C. */
#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors and memory ---- */

typedef enum lockstep_status {
  LOCKSTEP_OK = 0,
  LOCKSTEP_INVALID_ARGUMENT = 1, /* Bad usage or input, such as a missing or damaged model. */
  LOCKSTEP_OVERLOADED = 2,       /* The queue is full. The same call may work later. */
  LOCKSTEP_UNAVAILABLE = 3,      /* The engine is draining or has stopped. */
  LOCKSTEP_FAILED = 4            /* A device, a rank, the network or memory gave out. */
} lockstep_status;

/* This thread's latest error, and the field or argument at fault or "". Both last until its next.
 */
LOCKSTEP_API const char* lockstep_last_error(void);
LOCKSTEP_API const char* lockstep_last_error_field(void);

/* The library's, such as "0.1.0". */
LOCKSTEP_API const char* lockstep_version(void);

/* Frees a result with all that it points to, `next` included. Null is ignored, as in _destroy. */
LOCKSTEP_API void lockstep_free(void* result);

/* ---- Jobs: processes as ranks ---- */

typedef struct lockstep_job lockstep_job;

/* The processes that mpirun or srun started, or this one alone. It starts and ends MPI if needed.
 */
LOCKSTEP_API lockstep_status lockstep_job_join(lockstep_job** job);
/* For a host that owns MPI: pass `&comm, sizeof comm`. All its ranks call this together. Destroy
 * the engines and the job before MPI_Finalize. */
LOCKSTEP_API lockstep_status lockstep_job_from_mpi(const void* comm, size_t bytes,
                                                   lockstep_job** job);
/* The same, from a communicator's Fortran handle. */
LOCKSTEP_API lockstep_status lockstep_job_from_fortran(int comm, lockstep_job** job);
/* With no MPI. All ranks call this in any order, and meet at rank 0's address and port. Unless that
 * is a loopback address they need one secret token; NULL means LOCKSTEP_JOB_TOKEN. After `timeout`
 * seconds (0 means 600) it fails, and names the ranks that are missing. */
LOCKSTEP_API lockstep_status lockstep_job_join_at(int32_t rank, int32_t world_size,
                                                  const char* master_addr, int32_t master_port,
                                                  const char* token, double timeout,
                                                  lockstep_job** job);
LOCKSTEP_API lockstep_status lockstep_job_rank(const lockstep_job* job, int32_t* rank,
                                               int32_t* ranks);
/* An engine keeps its job alive, so either may be destroyed first. */
LOCKSTEP_API void lockstep_job_destroy(lockstep_job* job);

/* ---- Options ---- */

typedef int32_t lockstep_token;

typedef enum lockstep_log_level {
  LOCKSTEP_LOG_DEBUG = 0,
  LOCKSTEP_LOG_INFO = 1,
  LOCKSTEP_LOG_WARNING = 2,
  LOCKSTEP_LOG_ERROR = 3
} lockstep_log_level;

/* A full block has entered or left the prefix cache. */
typedef struct lockstep_cache_event {
  size_t size;
  const struct lockstep_cache_event* next;
  bool evicted;
  uint64_t hash;                /* Of the whole prefix that ends with this block. */
  uint64_t parent_hash;         /* When stored. 0 for a prompt's first block. */
  const lockstep_token* tokens; /* When stored. */
  size_t token_count;
  const char* lora_name; /* When stored, if an adapter computed it. Otherwise null. */
} lockstep_cache_event;

typedef struct lockstep_label {
  const char* name;
  const char* value;
} lockstep_label;

/* Holds the metrics of the engines whose options name it, for as long as each lives. Those that
 * share a served name need `metrics_labels` that differ. */
typedef struct lockstep_registry lockstep_registry;

LOCKSTEP_API lockstep_status lockstep_registry_create(lockstep_registry** registry);
/* One page in Prometheus's text format, with each family once. */
LOCKSTEP_API lockstep_status lockstep_registry_metrics(const lockstep_registry* registry,
                                                       char** text);
/* An engine keeps its registry alive, so either may be destroyed first. */
LOCKSTEP_API void lockstep_registry_destroy(lockstep_registry* registry);

/* Names a LoRA adapter, and may say where it is. */
typedef struct lockstep_lora {
  size_t size;
  const char* name;
  const char* path; /* A folder that PEFT saved, or a hub name. Null if it is loaded already. */
  int64_t id; /* Your own. In a request, another path or id replaces the adapter of that name. */
  bool load_inplace;       /* Reads the path again, and replaces any adapter of this name. */
  const char* fingerprint; /* If set, only this version will do. */
} lockstep_lora;

/* A field means what the command-line flag of its name does. Only `model` is needed. */
typedef struct lockstep_options {
  size_t size;
  const char* model; /* A Hugging Face folder or hub name. */
  const char* revision;
  const char* load_format;
  const char* served_model_name;
  const char* chat_template;
  const char* tool_call_parser;
  const char* reasoning_parser;

  const lockstep_job* job; /* Without one, ranks are threads. */
  const char* device;      /* "cpu", "cuda", or "cuda:2,3" to name this process's GPUs. */
  const char* dtype;
  const char* kv_cache_dtype;
  const char* quantization;
  int32_t tensor_parallel_size;
  int32_t threads;
  double step_timeout;

  int32_t block_size;
  int32_t num_blocks;
  double gpu_memory_utilization;
  uint64_t kv_cache_memory_bytes;
  int32_t max_model_len;
  int32_t max_num_seqs;
  int32_t max_num_batched_tokens;
  int32_t max_queued_requests;

  bool skip_tokenizer_init;
  bool enforce_eager;
  bool no_prefix_caching;
  bool host_steps; /* The engine has no thread to run on, and you call lockstep_engine_step. */

  const char* metrics_prefix;
  const lockstep_label* metrics_labels;
  size_t metrics_label_count;

  /* These may come from any thread. Without `on_log` the library is silent. */
  void (*on_log)(lockstep_log_level level, const char* message, void* user);
  void (*on_download)(const char* file, uint64_t done, uint64_t total, void* user);
  void (*on_cache_events)(const lockstep_cache_event* events, void* user);
  void (*on_failure)(const char* reason, void* user); /* Once a process, if a rank fails. */
  void* user;

  const char* scheduling_policy; /* "fcfs", or "priority" to let that displace running work. */

  bool deterministic;    /* On GPUs too, the same bits for any batch and rank count. */
  const char* tokenizer; /* A folder or hub name, in place of the model's. */
  const char* tokenizer_revision;
  const char* download_dir;
  const char* hf_overrides;               /* A JSON object. */
  const char* generation_config;          /* "auto", "vllm" or a folder. */
  const char* override_generation_config; /* A JSON object. */
  const uint64_t* seed;                   /* Seeds the requests that have none. */
  int64_t pipeline_parallel_size;
  const char* kv_events_config; /* A JSON object. */
  const lockstep_registry* registry;

  bool enable_sleep_mode; /* It changes nothing: an engine can always sleep. */
  bool enable_return_routed_experts;
  bool enable_lora;
  int32_t max_loras;
  int32_t max_lora_rank;
  const lockstep_lora* lora_modules; /* Loaded at the start. They imply `enable_lora`. */
  size_t lora_module_count;
  const char* logprobs_mode;      /* "raw_logprobs" or "processed_logprobs". */
  const char* speculative_config; /* A JSON object. */
  double kv_offloading_size;      /* The GiB of host memory for evicted blocks, over all ranks. */
} lockstep_options;

/* ---- Requests ---- */

typedef struct lockstep_bias {
  lockstep_token token;
  float bias;
} lockstep_bias;

/* A field means what it does in an OpenAI or vLLM request, but for what 0 stands for. */
typedef struct lockstep_sampling {
  size_t size;
  int32_t n;          /* 0 is 1. */
  int32_t max_tokens; /* 0 is all that there is room for. */
  int32_t min_tokens;
  float temperature; /* 0 takes the likeliest token. */
  int32_t top_k;
  float top_p; /* 0 is 1. */
  float min_p;
  float presence_penalty;
  float frequency_penalty;
  float repetition_penalty; /* 0 is 1. */
  uint64_t seed;            /* 0 is a random one, unless `has_seed`. */
  const lockstep_bias* logit_bias;
  size_t logit_bias_count;

  const char* const* stop;
  size_t stop_count;
  const lockstep_token* stop_token_ids;
  size_t stop_token_count;
  const lockstep_token* shown_tokens; /* Special tokens that stay in the text. */
  size_t shown_token_count;

  int32_t top_logprobs;        /* How many of the likeliest tokens to list. Implies `logprobs`. */
  int32_t top_prompt_logprobs; /* Implies `prompt_logprobs`. */
  bool logprobs;
  bool prompt_logprobs;
  bool score_only; /* Generates nothing. */
  bool has_seed;
  bool ignore_eos;
  bool keep_special_tokens;

  /* The form that the answer must have: at most one of these four. */
  bool json_object;
  const char* json_schema;
  const char* regex;
  const char* const* choices;
  size_t choice_count;
  const char* constrain_after; /* The answer is free up to and including this text. */

  const lockstep_token* allowed_token_ids; /* If there are any, only these are generated. */
  size_t allowed_token_count;
  const char* const* bad_words;
  size_t bad_word_count;
  bool include_stop_str_in_output;
  bool has_thinking_token_budget;
  int32_t thinking_token_budget;       /* 0 is no limit, unless `has_thinking_token_budget`. */
  const char* grammar;                 /* In EBNF. It takes the place of the four forms above. */
  int64_t routed_experts_prompt_start; /* `routed_experts` leaves out so many positions. */
} lockstep_sampling;

/* A conversation. The JSON is that of an OpenAI chat request's fields. */
typedef struct lockstep_chat {
  size_t size;
  const char* messages_json;
  const char* tools_json;
  const char* tool_choice; /* "auto", "none", "required", or OpenAI's object as JSON. */
  const char* tool_name;   /* In place of `tool_choice`: the tool that must be called. */
  bool single_tool_call;
  bool no_generation_prompt;
  bool continue_final_message; /* Implies `no_generation_prompt`. */
  bool add_special_tokens;
  const char* variables_json; /* An object of further variables for the template. */
} lockstep_chat;

typedef struct lockstep_logprob {
  lockstep_token token;
  float logprob; /* The model's own, unless `logprobs_mode` says otherwise. */
  int32_t rank;  /* 1 for the likeliest token. */
} lockstep_logprob;

typedef struct lockstep_logprobs {
  lockstep_logprob chosen;
  const lockstep_logprob* top; /* Best first. */
  size_t top_count;
} lockstep_logprobs;

/* A call, or a piece of one. Only its first piece has `id` and `name`; the rest have "". */
typedef struct lockstep_tool_call {
  size_t size;
  const struct lockstep_tool_call* next;
  int32_t index;
  const char* id;
  const char* name;
  const char* arguments; /* The pieces join to a JSON object, unless the answer was cut off. */
} lockstep_tool_call;

typedef enum lockstep_finish {
  LOCKSTEP_FINISH_NONE = 0,
  LOCKSTEP_FINISH_STOP = 1,
  LOCKSTEP_FINISH_LENGTH = 2,
  LOCKSTEP_FINISH_CANCELLED = 3,
  LOCKSTEP_FINISH_ERROR = 4,
  LOCKSTEP_FINISH_TOOL_CALLS = 5
} lockstep_finish;

/* What one choice of a request has gained since its last output. */
typedef struct lockstep_output {
  size_t size;
  const struct lockstep_output* next;
  uint64_t request;
  int32_t choice;
  int32_t cached_tokens;        /* Prompt tokens that came from the prefix cache. */
  const lockstep_token* tokens; /* A token that ends the choice is here, though not in `text`. */
  size_t token_count;
  const char* text; /* In a chat, without the reasoning and the calls. */
  size_t text_length;
  const char* reasoning;
  size_t reasoning_length;
  const lockstep_tool_call* tool_calls;

  const lockstep_logprobs* logprobs;        /* One for each token, or null. */
  const lockstep_logprobs* prompt_logprobs; /* In a choice's first output, from the second token. */
  size_t prompt_logprob_count;

  lockstep_finish finish_reason; /* Set in each choice's last output. */
  bool last;                     /* Every choice has now finished. */
  lockstep_token stop_token;     /* Which of `stop_token_ids` ended it, or -1. */
  const char* stop_string;       /* Which of `stop` ended it, or null. */
  const char* error;             /* Why it failed, or null. */

  /* In a choice's last output, with enable_return_routed_experts: [positions, routed_layers,
   * experts_per_token]. The positions are the prompt's and the answer's, but for the last. */
  const uint16_t* routed_experts;
  size_t routed_expert_count;
} lockstep_output;

/* What an unfinished choice had generated when it was interrupted. */
typedef struct lockstep_resumed {
  int32_t choice;
  const lockstep_token* tokens;
  size_t token_count;
} lockstep_resumed;

typedef struct lockstep_request {
  size_t size;
  /* The prompt is one of these four. With `chat`, `tokens` may stand in for what it renders to. */
  const char* text;
  const lockstep_chat* chat;
  const lockstep_token* tokens;
  size_t token_count;
  const float* embeddings; /* `hidden_size` floats for each position. */
  size_t float_count;

  const lockstep_sampling* sampling; /* Null takes the model's `default_sampling`. */
  int32_t priority;                  /* Lower runs first. */
  const char* cache_salt;            /* Requests share cached prefixes only if this is equal. */
  const lockstep_resumed* resume;    /* Only these choices run, each after its tokens. */
  size_t resume_count;

  /* Runs on the thread that runs the engine, and may submit and cancel. Without it, outputs wait
   * for lockstep_engine_poll. One with `last` set always comes, unless the request is extracted. */
  void (*on_output)(const lockstep_output* output, void* user);
  void* user;

  const lockstep_lora* lora; /* Null for the base model. With a path, it is loaded if it must be. */
} lockstep_request;

/* ---- Models ---- */

/* The model as loaded, with every choice that the options left open. */
typedef struct lockstep_model_info {
  size_t size;
  const char* name;
  const char* device;
  const char* fingerprint; /* Equal where a request can move from one engine to the other. */
  int32_t ranks;
  int32_t vocab_size;
  int32_t hidden_size;
  int32_t max_model_len;
  int32_t max_num_seqs;
  int32_t max_num_batched_tokens;
  int32_t block_size;
  int32_t num_blocks;
  int32_t sliding_window; /* If every layer has one, the widest. Otherwise 0. */
  bool encoder_decoder;
  bool has_chat_template;
  lockstep_token decoder_start_token;
  const lockstep_token* end_tokens;
  size_t end_token_count;
  const lockstep_sampling* default_sampling; /* From generation_config.json. */
  size_t short_context; /* With longrope, a longer sequence has other keys. Otherwise 0. */
  /* The shape of `routed_experts`. They are 0 without enable_return_routed_experts. */
  int32_t routed_layers;
  int32_t experts_per_token;
  int64_t num_experts;
} lockstep_model_info;

typedef struct lockstep_rank_capacity {
  size_t size;
  const struct lockstep_rank_capacity* next;
  int32_t first_query_head;
  int32_t query_heads;
  int32_t first_kv_head;
  int32_t kv_heads;
  int32_t mlp_width;
  int32_t vocab_rows;
  uint64_t weight_bytes;
  uint64_t cache_bytes_per_token;
  uint64_t cache_bytes;
  uint64_t cache_bytes_per_context; /* For one sequence of max_model_len tokens. */
  uint64_t state_bytes;             /* Of a sequence's recurrent state. The last two include one. */
} lockstep_rank_capacity;

typedef struct lockstep_capacity {
  size_t size;
  const char* architecture;
  const char* dtype;
  const char* kv_cache_dtype;
  int32_t max_model_len;
  int32_t block_size;
  int32_t num_blocks;
  const lockstep_rank_capacity* ranks;
} lockstep_capacity;

/* How a model would be shared out, from its config alone. */
LOCKSTEP_API lockstep_status lockstep_plan_capacity(const lockstep_options* options,
                                                    lockstep_capacity** capacity);
/* The hash that cache events give each full block of a prompt. `cache_salt` may be null. */
LOCKSTEP_API lockstep_status lockstep_prefix_hashes(const lockstep_token* tokens,
                                                    size_t token_count, int32_t block_size,
                                                    const char* cache_salt, uint64_t** hashes,
                                                    size_t* hash_count);

/* ---- Machines ---- */

/* One kernel or collective, on every rank and in every weight type that the device has. */
typedef struct lockstep_check {
  size_t size;
  const struct lockstep_check* next;
  const char* device; /* "cpu" or "cuda". */
  const char* name;
  const char* failure; /* The first thing that was wrong, or null. */
} lockstep_check;

typedef struct lockstep_diagnosis {
  size_t size;
  const lockstep_label* facts; /* What the ranks run on. */
  size_t fact_count;
  const lockstep_check* checks;
  size_t failure_count;
} lockstep_diagnosis;

/* What `lockstep doctor` does. It reads only the options about ranks and devices, and all of a
 * job's processes call it together. A check that fails is a result, and no error. */
LOCKSTEP_API lockstep_status lockstep_diagnose(const lockstep_options* options,
                                               lockstep_diagnosis** diagnosis);

/* ---- Text ---- */

typedef struct lockstep_tokenizer lockstep_tokenizer;

LOCKSTEP_API lockstep_status lockstep_tokenizer_encode(const lockstep_tokenizer* tokenizer,
                                                       const char* text, size_t length,
                                                       bool add_special_tokens,
                                                       lockstep_token** tokens,
                                                       size_t* token_count);
LOCKSTEP_API lockstep_status lockstep_tokenizer_encode_chat(const lockstep_tokenizer* tokenizer,
                                                            const lockstep_chat* chat,
                                                            lockstep_token** tokens,
                                                            size_t* token_count);
LOCKSTEP_API lockstep_status lockstep_tokenizer_decode(const lockstep_tokenizer* tokenizer,
                                                       const lockstep_token* tokens,
                                                       size_t token_count, bool keep_special_tokens,
                                                       char** text, size_t* length);
/* What one token adds in the middle of a text. It may be part of a character. */
LOCKSTEP_API lockstep_status lockstep_tokenizer_bytes(const lockstep_tokenizer* tokenizer,
                                                      lockstep_token token, char** bytes,
                                                      size_t* length);
/* Its special tokens, chat template and class, as a JSON object. */
LOCKSTEP_API lockstep_status lockstep_tokenizer_info(const lockstep_tokenizer* tokenizer,
                                                     char** json);

/* Takes one answer's text apart as it comes, for a runner's host. An engine does that itself. */
typedef struct lockstep_parser lockstep_parser;

LOCKSTEP_API lockstep_status lockstep_parser_create(const lockstep_tokenizer* tokenizer,
                                                    const lockstep_chat* chat,
                                                    lockstep_parser** parser);
/* Gives the text, reasoning and calls that this adds. Set `finish_reason` with the last piece. */
LOCKSTEP_API lockstep_status lockstep_parser_push(lockstep_parser* parser, const char* text,
                                                  size_t length, int32_t finish_reason,
                                                  lockstep_output** output);
LOCKSTEP_API void lockstep_parser_destroy(lockstep_parser* parser);

/* ---- The engine: Lockstep schedules ---- */

typedef struct lockstep_engine lockstep_engine;

typedef struct lockstep_stats {
  size_t size;
  int32_t running;
  int32_t waiting;
  int32_t used_blocks;   /* Held by live requests. */
  int32_t cached_blocks; /* Kept only for their prefix. */
  int32_t free_blocks;
  uint64_t waiting_tokens;
  uint64_t preemptions;
  double step_seconds; /* How long the current step has run. */
  const char* failure; /* Why the engine stopped, or null. */
  bool paused;
  bool sleeping;
  bool lacks_weights; /* After a sleep at level 2, or a failed update, until a whole update. */
  bool reserved[5];
} lockstep_stats;

/* The least work that the model's arithmetic needs, and what the machine can do, over all ranks. */
typedef struct lockstep_roofline {
  size_t size;
  double layer_flops_per_token;
  double logit_flops_per_row;
  double attention_flops_per_key;
  double weight_bytes_per_step;
  double cache_bytes_per_key;
  double peak_flops_per_second;
  double peak_bytes_per_second;
} lockstep_roofline;

/* Loads the model. Every process of the job calls this. Then rank 0 makes the calls below, and the
 * others follow: they compute until rank 0 destroys its engine, which cancels what is unfinished.
 */
LOCKSTEP_API lockstep_status lockstep_engine_create(const lockstep_options* options,
                                                    lockstep_engine** engine);
LOCKSTEP_API lockstep_status lockstep_engine_follow(lockstep_engine* engine);
/* Not from a callback. */
LOCKSTEP_API void lockstep_engine_destroy(lockstep_engine* engine);

LOCKSTEP_API lockstep_status lockstep_engine_info(const lockstep_engine* engine,
                                                  const lockstep_model_info** info);
LOCKSTEP_API lockstep_status lockstep_engine_tokenizer(const lockstep_engine* engine,
                                                       const lockstep_tokenizer** tokenizer);

/* Runs a request with no `on_output` to its end, and gives one whole output for each choice. */
LOCKSTEP_API lockstep_status lockstep_engine_generate(lockstep_engine* engine,
                                                      const lockstep_request* request,
                                                      lockstep_output** outputs);
/* Queues all the requests or none. `ids` is null, or has room for `count`. No id is 0. */
LOCKSTEP_API lockstep_status lockstep_engine_submit(lockstep_engine* engine,
                                                    const lockstep_request* requests, size_t count,
                                                    uint64_t* ids);
/* Takes one request's outputs, or with an `id` of 0 those of all. If there are none, it waits for
 * at most `timeout_ms`, and then gives null. It does not wait for a request that has ended or
 * moved. */
LOCKSTEP_API lockstep_status lockstep_engine_poll(lockstep_engine* engine, uint64_t id,
                                                  int32_t timeout_ms, lockstep_output** outputs);
/* With `host_steps`: runs one step and its callbacks. */
LOCKSTEP_API lockstep_status lockstep_engine_step(lockstep_engine* engine, bool* work_left);
/* Stops a request within a step. An id that has finished is ignored. */
LOCKSTEP_API lockstep_status lockstep_engine_cancel(lockstep_engine* engine, uint64_t id);
/* Takes an unfinished request out, to submit to another engine. Gives null if it has finished. */
LOCKSTEP_API lockstep_status lockstep_engine_extract(lockstep_engine* engine, uint64_t id,
                                                     lockstep_request** request);
/* What the prefix cache holds of a request, as `bytes` of a safetensors file. Only its prompt,
 * `resume`, `cache_salt` and adapter count. */
LOCKSTEP_API lockstep_status lockstep_engine_export_cache(lockstep_engine* engine,
                                                          const lockstep_request* request,
                                                          char** cache, size_t* bytes);
/* Puts such a file in the prefix cache, and gives its number of tokens. `request` has the export's
 * `cache_salt` and adapter, and needs no prompt. */
LOCKSTEP_API lockstep_status lockstep_engine_import_cache(lockstep_engine* engine,
                                                          const char* cache, size_t bytes,
                                                          const lockstep_request* request,
                                                          int32_t* imported);
/* Refuses new requests, and returns when the accepted ones have finished. */
LOCKSTEP_API lockstep_status lockstep_engine_drain(lockstep_engine* engine);

/* An adapter that is loaded. */
typedef struct lockstep_lora_info {
  size_t size;
  const struct lockstep_lora_info* next;
  const char* name;
  const char* path;
  const char* fingerprint; /* Of its weights and scales. */
  int64_t id;
  int64_t rank;
} lockstep_lora_info;

/* Not from a callback. If loading fails, nothing has changed. A request keeps the version that it
 * was submitted with. */
LOCKSTEP_API lockstep_status lockstep_engine_load_lora(lockstep_engine* engine,
                                                       const lockstep_lora* lora);
LOCKSTEP_API lockstep_status lockstep_engine_unload_lora(lockstep_engine* engine, const char* name);
/* By name. Null if there are none. */
LOCKSTEP_API lockstep_status lockstep_engine_loras(const lockstep_engine* engine,
                                                   lockstep_lora_info** loras);

LOCKSTEP_API lockstep_status lockstep_engine_stats(const lockstep_engine* engine,
                                                   lockstep_stats** stats);
/* In Prometheus's text format. */
LOCKSTEP_API lockstep_status lockstep_engine_metrics(const lockstep_engine* engine, char** text);
/* How many of a prompt's tokens would come from the prefix cache now. `cache_salt` may be null. */
LOCKSTEP_API lockstep_status lockstep_engine_cached_tokens(const lockstep_engine* engine,
                                                           const lockstep_token* tokens,
                                                           size_t token_count,
                                                           const char* cache_salt, int32_t* cached);
/* The largest `max_tokens` that the context and the pool allow after such a prompt, or 0. */
LOCKSTEP_API lockstep_status lockstep_engine_room_to_answer(const lockstep_engine* engine,
                                                            size_t prompt_tokens, int32_t* room);
/* Measures the machine between two steps. Takes a second or two. */
LOCKSTEP_API lockstep_status lockstep_engine_measure_roofline(lockstep_engine* engine,
                                                              lockstep_roofline** roofline);

/* ---- Pause, sleep and live weights. These wait for the engine, so not from a callback. ---- */

/* What becomes of the requests that are unfinished. */
typedef enum lockstep_pause_mode {
  LOCKSTEP_PAUSE_ABORT = 0, /* They are cancelled. */
  LOCKSTEP_PAUSE_WAIT = 1,  /* They finish first. */
  LOCKSTEP_PAUSE_KEEP = 2   /* They go on later, with the weights that serve by then. */
} lockstep_pause_mode;

typedef struct lockstep_named_tensor {
  const char* name;      /* As in the checkpoint. */
  const void* dl_tensor; /* A DLTensor, as in DLPack's dlpack.h, on the host or a GPU. */
} lockstep_named_tensor;

/* Returns once no step runs. Requests that come later wait for lockstep_engine_resume. */
LOCKSTEP_API lockstep_status lockstep_engine_pause(lockstep_engine* engine, int32_t mode,
                                                   bool clear_cache);
LOCKSTEP_API lockstep_status lockstep_engine_resume(lockstep_engine* engine);
LOCKSTEP_API lockstep_status lockstep_engine_reset_prefix_cache(lockstep_engine* engine,
                                                                bool reset_running_requests);
/* Levels 1 and 2 give back the memory. After level 2 the weights must come from an update. */
LOCKSTEP_API lockstep_status lockstep_engine_sleep(lockstep_engine* engine, int32_t level,
                                                   int32_t mode);
/* Wakes "weights" or "kv_cache", or with no tags both. */
LOCKSTEP_API lockstep_status lockstep_engine_wake_up(lockstep_engine* engine,
                                                     const char* const* tags, size_t tag_count);
/* These replace the weights. After LOCKSTEP_INVALID_ARGUMENT nothing has changed. After
 * LOCKSTEP_FAILED, requests are refused until all weights are replaced. Ask lockstep_engine_info
 * again for the new fingerprint. */
LOCKSTEP_API lockstep_status lockstep_engine_update_weights_from_disk(lockstep_engine* engine,
                                                                      const char* model_path);
LOCKSTEP_API lockstep_status lockstep_engine_update_weights(lockstep_engine* engine,
                                                            const lockstep_named_tensor* tensors,
                                                            size_t count);

/* ---- The runner: you schedule, and own the block tables ---- */

typedef struct lockstep_runner lockstep_runner;

/* One sequence's part of a step: a piece of its prompt, or its latest token. */
typedef struct lockstep_chunk {
  size_t size;
  const lockstep_token* tokens;
  size_t token_count;
  const float* embeddings; /* In place of `tokens`. */
  size_t float_count;
  const uint8_t* mask; /* None, or one for each position, with 0 for padding at either end. */
  size_t mask_count;

  int32_t position;       /* How many of the sequence's positions are in the cache already. */
  int32_t encoder_length; /* An encoder-decoder's, without padding. */
  const int32_t* blocks;  /* Position p lives in blocks[p / block_size]. */
  size_t block_count;
  const int32_t* cross_blocks; /* Where an encoder-decoder keeps its encoder's keys and values. */
  size_t cross_block_count;

  const int32_t* logits_at; /* Which positions of this chunk need logits. -1 is the last. */
  size_t logits_at_count;
  const lockstep_sampling* sampling; /* How to draw the next token. Null draws none. */
  int32_t choice;                    /* A draw depends on the seed, this, and the position. */
  const lockstep_token* prompt;      /* The sequence so far, for penalties and the model's rules. */
  size_t prompt_count;
  const lockstep_token* generated;
  size_t generated_count;
  /* With a short_context: the sequence's whole length so far, if it goes on after this chunk. */
  size_t sequence_length;
} lockstep_chunk;

typedef struct lockstep_chunk_result {
  size_t size;
  const struct lockstep_chunk_result* next;
  const float* logits; /* `vocab_size` floats for each of `logits_at`. */
  size_t float_count;
  lockstep_token token;              /* -1 if none was asked for, or the logits were not finite. */
  const lockstep_logprobs* logprobs; /* That token's, or null. */
} lockstep_chunk_result;

typedef struct lockstep_block_pair {
  int32_t from;
  int32_t to;
} lockstep_block_pair;

/* These five are as an engine's. */
LOCKSTEP_API lockstep_status lockstep_runner_create(const lockstep_options* options,
                                                    lockstep_runner** runner);
LOCKSTEP_API lockstep_status lockstep_runner_follow(lockstep_runner* runner);
LOCKSTEP_API void lockstep_runner_destroy(lockstep_runner* runner);
LOCKSTEP_API lockstep_status lockstep_runner_info(const lockstep_runner* runner,
                                                  const lockstep_model_info** info);
LOCKSTEP_API lockstep_status lockstep_runner_tokenizer(const lockstep_runner* runner,
                                                       const lockstep_tokenizer** tokenizer);

/* One step, with a result for each chunk. All of the input is checked before anything is written.
 */
LOCKSTEP_API lockstep_status lockstep_runner_run(lockstep_runner* runner,
                                                 const lockstep_chunk* chunks, size_t count,
                                                 lockstep_chunk_result** results);
/* Runs the encoder on each chunk's whole input, and fills its `cross_blocks`. */
LOCKSTEP_API lockstep_status lockstep_runner_encode(lockstep_runner* runner,
                                                    const lockstep_chunk* chunks, size_t count);
LOCKSTEP_API lockstep_status lockstep_runner_copy_blocks(lockstep_runner* runner,
                                                         const lockstep_block_pair* copies,
                                                         size_t count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#endif
