#include "launch/server/relay.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "launch/dialects/routes.h"
#include "launch/server/relay_wire.h"

// The journal holds a call's outputs. A replica that takes a call over gives them to a new writer,
// which so comes to where the old one was, and has the engine go on after their tokens.
namespace lockstep::relay {
namespace {

using openai::Delivery;
using openai::ParsedRequest;
using openai::Route;

/// How much longer or shorter a chat's prompt may become with the date in its template.
constexpr size_t kDateTokens = 32;
/// An id or a date. Many events repeat one.
constexpr size_t kLongestStamp = 64;
/// What a token may add to a text beyond its own: a space, or marks for a broken character.
constexpr size_t kSpareTokenBytes = 16;

enum Record : uint8_t { kStamp, kOutput };

void pack_tokens(Packer& out, const std::vector<TokenId>& tokens) {
  out.number(tokens.size());
  for (const TokenId token : tokens) out.number(token);
}

void pack_logprobs(Packer& out, std::span<const PositionLogprobs> positions) {
  const auto pack = [&](const TokenLogprob& entry) {
    out.number(entry.token).number(std::bit_cast<uint32_t>(entry.logprob)).number(entry.rank);
  };
  out.number(positions.size());
  for (const PositionLogprobs& position : positions) {
    pack(position.chosen);
    out.number(position.top.size());
    std::ranges::for_each(position.top, pack);
  }
}

/// A stream's writer keeps nothing of the log-probabilities that it has written.
void pack_output(Packer& out, const Delivery& delivery, bool with_logprobs, bool with_routes) {
  const Output& output = delivery.output;
  out.number(kOutput).number(delivery.prompt).number(output.choice);
  pack_tokens(out, output.tokens);
  out.text(output.text).text(output.resumed_text);
  out.number(output.cached_tokens).number(output.reasoning_tokens);
  out.number(static_cast<uint64_t>(output.finish_reason));
  out.number(output.stop_token ? *output.stop_token + 1 : 0).number(output.stop_string ? 1 : 0);
  if (output.stop_string) out.text(*output.stop_string);
  if (!with_logprobs) return;
  pack_logprobs(out, output.logprobs);
  pack_logprobs(out, output.prompt_logprobs);
  if (!with_routes) return;
  out.number(output.routed_experts.size());
  for (const uint16_t expert : output.routed_experts) out.number(expert);
}

/// Anyone with a key can send a journal, so each number is checked.
class JournalReader {
 public:
  JournalReader(std::string_view journal, const openai::Model& model, const ParsedRequest& request)
      : in_{journal}, model_(model), request_(request) {
    if (journal.empty()) return;
    if (in_.text() != identity_of(model) + request.lora.fingerprint) {
      throw openai::Refusal(
          503, "unavailable",
          "the answer was begun with another model, adapter, release or number format");
    }
    chat_prompt = tokens();
    for (const openai::Prompt& prompt : request.prompts) {
      // A writer takes the journal before the engine has judged the prompts.
      if (prompt.tokens.empty()) refuse_message();
      for (const ResumedChoice& choice : prompt.resume) allow_text_of(choice.tokens);
    }
  }

  std::optional<Delivery> next() {
    while (!in_.rest.empty()) {
      const uint64_t record = in_.number(kOutput);
      if (record == kOutput) return delivery();
      const std::string_view stamp = in_.text();
      // A reply has two, and one for each call.
      if (record != kStamp || stamp.size() > kLongestStamp || stamps.size() > longest() + 2) {
        refuse_message();
      }
      stamps.emplace_back(stamp);
    }
    return std::nullopt;
  }

  std::vector<TokenId> chat_prompt;
  std::deque<std::string> stamps;  ///< Those that `next` has passed.

 private:
  int count(size_t most) { return static_cast<int>(in_.number(most)); }
  TokenId token() { return count(model_.info.vocab_size - 1); }

  std::vector<TokenId> tokens() {
    std::vector<TokenId> tokens(count(std::min<size_t>(in_.rest.size(), longest())));
    for (TokenId& each : tokens) each = token();
    return tokens;
  }

  size_t longest() const { return model_.info.max_model_len; }

  void allow_text_of(std::span<const TokenId> tokens) {
    if (!model_.tokenizer) return;
    for (const TokenId& token : tokens) {
      text_room_ += model_.tokenizer->decode({&token, 1}, false).size() + kSpareTokenBytes;
    }
  }

  /// A writer may keep a text and repeat it, so it is no longer than the tokens so far could give.
  std::string_view text() {
    const std::string_view text = in_.text();
    if (text.size() > text_room_) refuse_message();
    text_room_ -= text.size();
    return text;
  }

  TokenLogprob logprob() {
    return {token(), std::bit_cast<float>(static_cast<uint32_t>(in_.number(UINT32_MAX))),
            count(INT_MAX)};
  }

  std::vector<PositionLogprobs> logprobs(size_t most) {
    std::vector<PositionLogprobs> positions(count(std::min(in_.rest.size(), most)));
    for (PositionLogprobs& position : positions) {
      position.chosen = logprob();
      position.top.resize(count(SamplingParams::kMostTopLogprobs));
      for (TokenLogprob& entry : position.top) entry = logprob();
    }
    return positions;
  }

  std::vector<uint16_t> routes() {
    const size_t each = size_t{1} * model_.info.routed_layers * model_.info.experts_per_token;
    std::vector<uint16_t> experts(count(std::min(in_.rest.size(), each * longest())));
    if (experts.size() % each != 0) refuse_message();
    for (uint16_t& expert : experts) expert = count(model_.info.num_experts - 1);
    return experts;
  }

  Delivery delivery() {
    if (request_.sampling.n < 1) refuse_message();
    Delivery delivery{.prompt = in_.number(request_.prompts.size() - 1)};
    Output& output = delivery.output;
    output.choice = count(request_.sampling.n - 1);
    output.tokens = tokens();
    allow_text_of(output.tokens);
    output.text = text();
    output.resumed_text = text();
    output.cached_tokens = count(longest());
    output.reasoning_tokens = count(output.tokens.size());
    output.finish_reason =
        static_cast<FinishReason>(count(static_cast<size_t>(FinishReason::cancelled)));
    if (const int stop = count(INT_MAX); stop > 0) output.stop_token = stop - 1;
    if (count(1) == 1) {
      output.stop_string = in_.text();
      if (std::ranges::count(request_.sampling.stop, *output.stop_string) == 0) refuse_message();
    }
    if (request_.stream) return delivery;
    output.logprobs = logprobs(output.tokens.size());
    output.prompt_logprobs = logprobs(longest());
    if (model_.info.routed_layers > 0) output.routed_experts = routes();
    return delivery;
  }

  Unpacker in_;
  const openai::Model& model_;
  const ParsedRequest& request_;
  size_t text_room_ = 0;
};

std::string frame(const Packer& content) { return std::move(Packer().text(content.bytes).bytes); }

/// What the reader and the writer of one order share.
struct Errand {
  openai::Dialect dialect;
  openai::ByteBudget* replies = nullptr;
  std::optional<size_t> key;
  uint64_t seed = 0;
  uint64_t seeds_given = 0;
  std::string journal;  ///< Until the writer has caught up.
  dialects::ResponseStore store{UINT64_MAX};
  std::set<std::string> recalled;
  openai::Stamps stamps;
  ParsedRequest request;  ///< As the client means it. The engine gets what is left of it.
  size_t unfinished = 0;  ///< Choices.
};

class FrameWriter final : public openai::Writer {
 public:
  FrameWriter(std::shared_ptr<Errand> errand, const openai::Model& model,
              std::unique_ptr<Writer> inner)
      : errand_(std::move(errand)),
        model_(model),
        inner_(std::move(inner)),
        claim_(errand_->replies) {
    const ParsedRequest& request = errand_->request;
    const std::string earlier = std::exchange(errand_->journal, {});
    JournalReader reader(earlier, model, request);
    while (std::optional<Delivery> delivery = reader.next()) {
      settle(*delivery);
      write(std::move(*delivery));
    }
    opened_ = !earlier.empty();
  }

  std::string whole(std::span<const Delivery> /*choices*/, size_t /*expected_bytes*/) override {
    fail("a relayed call is always a stream");
  }

  std::string events(const Delivery& given) override {
    // Only now, since the weights may have changed while the request waited.
    if (!std::exchange(opened_, true)) {
      const ParsedRequest& request = errand_->request;
      journal_.text(identity_of(model_) + request.lora.fingerprint);
      pack_tokens(journal_, request.route == Route::chat ? request.prompts.front().tokens
                                                         : std::vector<TokenId>());
    }
    Delivery delivery = given;
    settle(delivery);
    pack_output(journal_, delivery, !errand_->request.stream, model_.info.routed_layers > 0);
    std::string events = write(std::move(delivery));
    // The last output goes with the end, so that a journal always leaves something to resume.
    if (given.output.finish_reason != FinishReason::none && --errand_->unfinished == 0) {
      last_ = std::move(events);
      return {};
    }
    for (const std::string& stamp : std::exchange(errand_->stamps.made, {})) {
      journal_.number(kStamp).text(stamp);
    }
    return frame(Packer().number(kProgress).text(std::exchange(journal_.bytes, {})).text(events));
  }

  std::string last_events() override {
    std::vector<Delivery> choices;
    choices.reserve(growing_.size());
    for (auto& [place, whole] : growing_) choices.push_back({place.first, std::move(whole)});
    Packer out;
    out.number(kEnd);
    out.text(errand_->request.stream ? last_ + inner_->last_events()
                                     : inner_->whole(choices, claim_.bytes()));
    out.text(openai::describe_usage(usage()));
    const auto stored = errand_->store.latest({});
    if (stored && !errand_->recalled.contains(stored->id)) out.response(*stored);
    return frame(out);
  }

  std::string failure_events(const std::exception& error) override {
    const openai::Reply reply = openai::error_reply(error);
    return frame(Packer().number(kFailure).number(reply.status).text(reply.body));
  }

  bool repeats_much() const override {
    return inner_->repeats_much() || claim_.bytes() > openai::ByteBudget::kSmallBytes;
  }
  const openai::Usage& usage() const override { return inner_->usage(); }

 private:
  using Place = std::pair<size_t, int>;  ///< A prompt and a choice.

  /// Makes a resumed choice's output what it would have been on the first replica.
  void settle(Delivery& delivery) {
    Output& output = delivery.output;
    output.cached_tokens = cached_.try_emplace(delivery.prompt, output.cached_tokens).first->second;
    if (begun_.emplace(delivery.prompt, output.choice).second) return;
    output.resumed_text.clear();
    output.prompt_logprobs.clear();
  }

  std::string write(Delivery delivery) {
    if (errand_->request.stream) return inner_->events(delivery);
    openai::grow_reply(claim_, openai::reply_bytes(delivery.output));
    growing_[{delivery.prompt, delivery.output.choice}].append(std::move(delivery.output));
    return {};
  }

  const std::shared_ptr<Errand> errand_;
  const openai::Model& model_;
  const std::unique_ptr<Writer> inner_;
  bool opened_ = false;  ///< Whether the journal has begun.
  openai::ByteClaim claim_;
  Packer journal_;  ///< What the front does not have yet.
  std::map<size_t, int> cached_;
  std::set<Place> begun_;
  std::map<Place, Output> growing_;
  std::string last_;
};

class OrderReader final : public openai::Reader {
 public:
  OrderReader(std::shared_ptr<Errand> errand, const Fields& body)
      : errand_(std::move(errand)), inner_(errand_->dialect.reader(body)) {}

  ParsedRequest parse(const openai::Model& model) override {
    ParsedRequest& meant = errand_->request = inner_->parse(model);
    meant.stamps = &errand_->stamps;
    // So that another replica goes on only with the same version.
    const Json named = {{"model", meant.model}};
    if (const auto lora = openai::check_model(model, Fields(named)))
      meant.lora.fingerprint = lora->fingerprint;
    meant.cache_salt = openai::salt_under(errand_->key, meant.cache_salt);
    for (uint64_t number = errand_->seeds_given; openai::Prompt& prompt : meant.prompts) {
      prompt.seed = meant.sampling.seed.value_or(
          XXH3_64bits_withSeed(&number, sizeof(number), errand_->seed));
      ++number;
    }
    ParsedRequest left = errand_->journal.empty() ? meant : remainder(model);
    left.stream = true;
    for (const openai::Prompt& prompt : left.prompts) {
      if (prompt.finished) continue;
      errand_->unfinished += prompt.resume.empty() ? left.sampling.n : prompt.resume.size();
    }
    return left;
  }

  std::unique_ptr<openai::Writer> writer(const openai::Model& model, const ParsedRequest& /*left*/,
                                         const std::string& request_id) override {
    return std::make_unique<FrameWriter>(errand_, model,
                                         inner_->writer(model, errand_->request, request_id));
  }

  [[noreturn]] void blame(const Error& error) const override {
    inner_->blame(error);
    std::terminate();  // g++ does not take a virtual function's word that it will not return.
  }

 private:
  ParsedRequest remainder(const openai::Model& model) {
    ParsedRequest& meant = errand_->request;
    if (meant.sampling.n > SamplingParams::kMostChoices) refuse_message();
    // Before the journal is checked, so that no update can come between the two unseen.
    meant.fingerprint = model.fingerprint();
    JournalReader journal(errand_->journal, model, meant);
    if (meant.route == Route::chat) {
      std::vector<TokenId>& tokens = meant.prompts.front().tokens;
      const size_t size = journal.chat_prompt.size();
      if (size == 0 || size > tokens.size() + kDateTokens) refuse_message();
      tokens = std::move(journal.chat_prompt);
    }

    ParsedRequest left = meant;
    size_t wanted = 0;
    for (openai::Prompt& prompt : left.prompts) {
      const bool all_run = prompt.resume.empty() && !prompt.finished;
      for (int choice = 0; all_run && choice < left.sampling.n; ++choice) {
        prompt.resume.push_back({choice, {}});
      }
      wanted += prompt.resume.size();
    }
    std::set<std::pair<size_t, int>> begun;
    while (const std::optional<Delivery> delivery = journal.next()) {
      const Output& output = delivery->output;
      std::vector<ResumedChoice>& choices = left.prompts[delivery->prompt].resume;
      const auto choice = std::ranges::find(choices, output.choice, &ResumedChoice::choice);
      if (choice == choices.end()) refuse_message();
      begun.emplace(delivery->prompt, output.choice);
      choice->tokens.insert(choice->tokens.end(), output.tokens.begin(), output.tokens.end());
      if (std::ssize(choice->tokens) > model.info.max_model_len) refuse_message();
      if (output.finish_reason != FinishReason::none) choices.erase(choice);
    }
    for (openai::Prompt& prompt : left.prompts) prompt.finished = prompt.resume.empty();
    if (std::ranges::all_of(left.prompts, &openai::Prompt::finished)) refuse_message();
    if (begun.size() == wanted) left.sampling.prompt_logprobs.reset();
    errand_->stamps.earlier = std::move(journal.stamps);
    return left;
  }

  std::shared_ptr<Errand> errand_;
  std::unique_ptr<Reader> inner_;
};

}  // namespace

std::string identity_of(const openai::Model& model) {
  return fmt::format("{} {}{}", LOCKSTEP_VERSION, model.fingerprint(),
                     model.info.routed_layers > 0 ? " with routed experts" : "");
}

void accept_order(HttpRequest& request, openai::CallOptions& options) {
  const std::string order = std::move(request.body);
  Unpacker in{order};
  const auto errand = std::make_shared<Errand>();
  const std::string path(in.text());
  const auto dialect = dialects::dialect_at(path, {&errand->store, {}});
  if (!dialect) refuse_message();
  errand->dialect = *dialect;
  errand->replies = options.replies;
  if (const uint64_t key = in.number(); key > 0) errand->key = key - 1;
  errand->seed = in.number();
  errand->seeds_given = in.number();
  for (uint64_t count = in.number(kMaxRequestValues); count > 0; --count) {
    dialects::StoredResponse response = in.response();
    if (errand->recalled.insert(response.id).second) errand->store.put({}, std::move(response));
  }
  const std::string_view body = in.text();
  if (body.size() > kMaxBodyBytes || in.rest.size() > kMaxJournalBytes) refuse_message();
  errand->journal = in.rest;
  request.path = path;
  request.body = body;
  options.dialect = {.reader = [errand](const Fields& given) {
    return std::make_unique<OrderReader>(errand, given);
  }};
}

}  // namespace lockstep::relay
