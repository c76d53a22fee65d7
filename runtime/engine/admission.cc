#include "runtime/engine/admission.h"

#include <lockstep/engine.h>
#include <xxhash.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "runtime/engine/lora_registry.h"
#include "runtime/engine/request_checks.h"
#include "runtime/engine/request_limits.h"
#include "runtime/engine/text_rules.h"

namespace lockstep {
namespace {

void check_stops(std::span<const std::string> stops, bool has_tokenizer) {
  if (!stops.empty() && !has_tokenizer) {
    reject_field("stop", "stop needs a tokenizer; use stop_token_ids with --skip-tokenizer-init");
  }
  if (stops.size() > kMostStopStrings) {
    reject_field("stop", "stop has {} strings; give at most {}", stops.size(), kMostStopStrings);
  }
  for (const std::string& stop : stops) {
    if (stop.empty() || stop.size() > kLongestStopString) {
      reject_field("stop", "stop has a string of {} bytes; each must have from 1 to {}",
                   stop.size(), kLongestStopString);
    }
  }
}

/// The salt of a task with an adapter starts with this, which is not UTF-8.
constexpr std::string_view kLoraMark = "\xFFlora:";

void check_salt(std::string_view salt) {
  if (salt.starts_with(kLoraMark))
    reject_field("cache_salt", "cache_salt starts as only an adapter's may; choose another");
  if (salt.size() > Request::kLongestCacheSalt) {
    reject_field("cache_salt", "cache_salt has {} bytes, but the limit is {}; shorten or hash it",
                 salt.size(), Request::kLongestCacheSalt);
  }
}

/// What a prompt leaves for its answer, were the request alone.
class Room {
 public:
  Room(size_t prompt_tokens, const Admission& admission)
      : model_(admission.model),
        cache_(admission.cache),
        input_(static_cast<int64_t>(prompt_tokens)),
        decoder_prompt_(model_.encoder_decoder ? 1 : input_),
        pool_(int64_t{model_.num_blocks} * cache_.decoder_groups()) {}

  int tokens() const {
    if (in_context() <= 0) return 0;
    return static_cast<int>(std::clamp<int64_t>(in_pool(), 0, in_context()));
  }

  /// Throws if the answer cannot have `wanted` tokens.
  void require_tokens(int wanted) const {
    const int64_t room = in_context();
    if (room < std::min(wanted, 1)) {
      refuse("prompt", model_.max_model_len,
             fmt::format("the prompt has {} tokens{}; shorten it, or raise --max-model-len", input_,
                         room == 0 ? ", which leaves no room to answer" : ""));
    }
    if (wanted > room) {
      refuse("max_tokens", model_.max_model_len,
             fmt::format("the prompt has {} tokens and max_tokens is {}; lower max_tokens to {}, "
                         "or raise --max-model-len",
                         input_, wanted, room));
    }
    if (blocks_for(wanted) > model_.num_blocks) {
      refuse(blocks_for(0) > model_.num_blocks ? "prompt" : "max_tokens", cache_.longest(pool_),
             fmt::format("the request needs {} blocks (a prompt of {} tokens and max_tokens {}), "
                         "and the whole pool has {}; shorten it, or raise --num-blocks or the "
                         "cache's memory",
                         blocks_for(wanted), input_, wanted, model_.num_blocks));
    }
  }

 private:
  // Agent libraries shorten a history only when they see OpenAI's words.
  [[noreturn]] static void refuse(const char* field, int64_t most, std::string_view why) {
    throw ContextLengthError(
        fmt::format("This model's maximum context length is {} tokens. However, {}", most, why),
        field);
  }

  int64_t in_context() const {
    return input_ > model_.max_model_len ? -1 : model_.max_model_len - decoder_prompt_;
  }

  // These take a prompt that fits the context. An answer's last token takes no slot.
  int encoded() const { return model_.encoder_decoder ? static_cast<int>(input_) : 0; }
  int64_t in_pool() const { return cache_.longest(pool_, encoded()) + 1 - decoder_prompt_; }
  int64_t blocks_for(int tokens) const {
    const int slots = static_cast<int>(decoder_prompt_) + std::max(tokens - 1, 0);
    return ceil_div(cache_.blocks_for(slots, encoded()), cache_.decoder_groups());
  }

  const ModelInfo& model_;
  const CacheLayout& cache_;
  int64_t input_;
  int64_t decoder_prompt_;
  int64_t pool_;
};

EmbeddingDigest digest_embeddings(std::span<const float> values) {
  const XXH128_hash_t hash = XXH3_128bits(values.data(), values.size_bytes());
  return {hash.low64, hash.high64};
}

template <typename T, size_t kCount>
void append_bytes(std::string& text, std::span<const T, kCount> values) {
  text.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

/// The prompt goes to the encoder, and the decoder begins with its start token.
void give_to_encoder(Task& task, const GenerationConfig& generation) {
  task.encoder_input = std::exchange(task.prompt, {*generation.decoder_start});
  // The encoder looks both ways, so every block depends on all of its input.
  task.cache_salt = fmt::format("{}:{}", task.cache_salt.size(), task.cache_salt);
  append_bytes(task.cache_salt, std::span<const TokenId>(task.encoder_input));
  if (task.embeddings.empty()) return;
  const EmbeddingDigest digest = digest_embeddings(task.embeddings);
  append_bytes(task.cache_salt, std::span(digest));
}

/// Keeps the blocks of each version of each adapter apart from all others.
void note_lora(Task& task, const LoraRequest& lora, const Admission& admission) {
  if (lora.name.empty() && lora.path.empty()) return;
  task.lora = require_enabled(admission.loras).resolve(lora);
  const LoraInfo& info = task.lora->info;
  task.cache_salt = fmt::format("{}{}:{}:{}:{}", kLoraMark, info.fingerprint, info.name.size(),
                                info.name, task.cache_salt);
}

/// Keeps the keys of a sequence that has outgrown the short context apart from all others.
void note_short_context(Task& task, const ModelInfo& model) {
  task.short_context = model.short_context;
  // It is longer than any that a client may choose.
  if (task.short_context > 0)
    task.long_salt = task.cache_salt + std::string(Request::kLongestCacheSalt + 1, ' ');
}

/// The model's own limits give way to the request's, and to the room that there is.
void settle_lengths(Task& task, const Admission& admission) {
  const GenerationConfig& generation = admission.generation;
  SamplingParams& sampling = task.sampling;
  const Room room(task.input_length(), admission);
  if (const int limit = generation.token_limit) {
    sampling.max_tokens = std::min(sampling.max_tokens.value_or(limit), limit);
  }
  const bool own_max = sampling.max_tokens != generation.sampling.max_tokens;
  room.require_tokens(own_max ? sampling.max_tokens.value_or(1) : 1);
  task.max_tokens = std::min(sampling.max_tokens.value_or(room.tokens()), room.tokens());
  if (sampling.min_tokens == generation.sampling.min_tokens) {
    const int least = std::max(sampling.min_tokens, generation.min_length - task.prompt_length());
    sampling.min_tokens = std::min(least, task.max_tokens);
  }
  if (sampling.min_tokens > task.max_tokens) {
    reject_field("min_tokens", "min_tokens is {}, but it must be at most max_tokens ({})",
                 sampling.min_tokens, task.max_tokens);
  }
}

void check_prompt(const Request& request, const ModelInfo& model) {
  const SamplingParams& sampling = request.sampling;
  if (request.prompt_embeds.empty()) {
    if (request.prompt.empty())
      reject_field("prompt", "the prompt has no tokens; give at least one");
    check_tokens("prompt", request.prompt, model);
  } else if (!request.prompt.empty()) {
    reject_field("prompt_embeds", "the request has both prompt and prompt_embeds; give only one");
  } else if (sampling.prompt_logprobs) {
    reject_field("prompt_logprobs",
                 "prompt_embeds have no tokens to score; leave out prompt_logprobs");
  }
  check_finite("prompt_embeds", request.prompt_embeds);
  if (model.encoder_decoder && (sampling.prompt_logprobs || sampling.max_tokens == 0)) {
    reject_field(sampling.prompt_logprobs ? "prompt_logprobs" : "max_tokens",
                 "an encoder-decoder model cannot score its prompt; leave out echo with logprobs, "
                 "prompt_logprobs and a max_tokens of 0");
  }
}

/// Some token must be left to choose at every step.
void check_allowed_tokens(const Task& task) {
  const std::vector<TokenId>& allowed = task.sampling.allowed_token_ids;
  if (allowed.empty()) return;
  if (constrains(task.sampling.structured_outputs)) {
    reject_field("allowed_token_ids",
                 "allowed_token_ids cannot go with a schema, a pattern or a call that must fit "
                 "one; keep one of them");
  }
  if (task.sampling.min_tokens > 0 &&
      std::ranges::all_of(allowed, [&](TokenId token) { return task.ends_with(token); })) {
    reject_field("allowed_token_ids",
                 "allowed_token_ids has only end tokens, which min_tokens forbids; allow another");
  }
}

void check_follows_grammar(const Task& task, const ResumedChoice& resumed) {
  const std::unique_ptr<Matcher> matcher = task.start_matcher();
  for (size_t index = task.forced_first ? 1 : 0; index < resumed.tokens.size(); ++index) {
    if (matcher->accept(resumed.tokens[index])) continue;
    reject_field("resume",
                 "token {} of those to resume from breaks the request's schema or pattern; "
                 "send the request as it first was",
                 index);
  }
}

void check_resume(const Task& task, const ModelInfo& model) {
  std::set<int> seen;
  for (const ResumedChoice& resumed : task.resume) {
    const auto& [choice, tokens] = resumed;
    if (choice < 0 || choice >= task.sampling.n || !seen.insert(choice).second) {
      reject_field("resume",
                   "resume names choice {}, but n is {}; name each from 0 to {} at most once",
                   choice, task.sampling.n, task.sampling.n - 1);
    }
    if (tokens.empty()) continue;
    check_tokens("resume", tokens, model);
    const auto ends = [&](TokenId token) { return task.ends_with(token); };
    if (std::ssize(tokens) > task.max_tokens ||
        std::any_of(tokens.begin(), tokens.end() - 1, ends)) {
      reject_field(
          "resume",
          "choice {} has {} tokens, which go on past an end token or the max_tokens of {}; "
          "send the request as it first was",
          choice, tokens.size(), task.max_tokens);
    }
    if (task.grammar) check_follows_grammar(task, resumed);
  }
}

}  // namespace

int room_to_answer(size_t prompt_tokens, const Admission& admission) {
  return Room(prompt_tokens, admission).tokens();
}

Task make_task(Request& request, const Admission& admission) {
  const ModelInfo& model = admission.model;
  const GenerationConfig& generation = admission.generation;
  check_prompt(request, model);
  settle_sampling(request.sampling, model);
  if (!admission.tokenizer && request.sampling.stop == generation.sampling.stop) {
    request.sampling.stop.clear();
  }
  check_stops(request.sampling.stop, admission.tokenizer != nullptr);
  check_salt(request.cache_salt);

  Task task{.prompt = std::move(request.prompt),
            .sampling = std::move(request.sampling),
            .priority = request.priority,
            .cache_salt = request.cache_salt,
            .client_salt = std::move(request.cache_salt),
            .embeddings = std::move(request.prompt_embeds),
            .vocab_size = model.vocab_size,
            .resume = std::move(request.resume),
            .rules = &generation.rules};
  task.processed_logprobs = model.processed_logprobs;
  note_lora(task, request.lora, admission);
  note_short_context(task, model);
  const size_t embedded = count_embeddings("prompt_embeds", task.embeddings, model);
  if (embedded > 0) task.prompt.assign(embedded, kEmbedded);
  if (model.encoder_decoder) give_to_encoder(task, generation);
  // As in `transformers`, it is the sequence's second token that is forced.
  if (task.prompt_length() == 1) task.forced_first = generation.forced_first;

  const SamplingParams& sampling = task.sampling;
  settle_lengths(task, admission);
  for (int first = 0; !model.encoder_decoder && std::cmp_less(first, embedded);
       first += model.block_size) {
    task.digests.push_back(digest_embeddings(task.embeddings_of(first, first + model.block_size)));
  }

  task.routes = model.routed_layers * model.experts_per_token;
  if (const int start = sampling.routed_experts_prompt_start;
      start < 0 || start > task.prompt_length()) {
    reject_field("routed_experts_prompt_start",
                 "routed_experts_prompt_start is {}, but must be from 0 to the prompt's {} tokens",
                 start, task.prompt_length());
  }

  task.seed = *sampling.seed;
  if (!sampling.ignore_eos) task.end_tokens = generation.end_tokens;
  std::ranges::copy(sampling.stop_token_ids, std::back_inserter(task.end_tokens));
  std::ranges::sort(task.end_tokens);
  check_allowed_tokens(task);
  task.bad_words = encode_bad_words(task, admission.tokenizer);
  task.thinking_budget = make_thinking_budget(task, admission.tokenizer);
  if (constrains(sampling.structured_outputs)) {
    task.grammar = admission.grammars.compile(sampling.structured_outputs, request.abandoned);
  }
  check_resume(task, model);
  return task;
}

Task make_lookup(std::span<const TokenId> prompt, std::string_view salt, const Admission& admission,
                 const LoraRequest& lora) {
  check_tokens("prompt", prompt, admission.model);
  check_salt(salt);
  Task task{.prompt = {prompt.begin(), prompt.end()}, .cache_salt = std::string(salt)};
  note_lora(task, lora, admission);
  note_short_context(task, admission.model);
  if (admission.model.encoder_decoder) give_to_encoder(task, admission.generation);
  return task;
}

Request request_of(const Task& task) {
  Request request{.sampling = task.sampling,
                  .priority = task.priority,
                  .cache_salt = task.client_salt,
                  .prompt_embeds = task.embeddings};
  if (task.lora) {
    const LoraInfo& info = task.lora->info;
    request.lora = {
        .name = info.name, .path = info.path, .id = info.id, .fingerprint = info.fingerprint};
  }
  if (task.embeddings.empty()) {
    request.prompt = task.encoder_input.empty() ? task.prompt : task.encoder_input;
  }
  return request;
}

}  // namespace lockstep
