#include "runtime/engine/request_state.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/engine/admission.h"

namespace lockstep {
namespace {

std::string_view label_of(FinishReason reason) {
  switch (reason) {
    case FinishReason::stop:
      return "stop";
    case FinishReason::length:
      return "length";
    case FinishReason::cancelled:
      return "abort";
    default:
      return "error";
  }
}

}  // namespace

RequestState::RequestState(Submission submission, const Tokenizer* tokenizer, Metrics& metrics,
                           std::vector<Output>& outputs)
    : submission_(std::move(submission)),
      task_(*submission_.task),
      tokenizer_(tokenizer),
      metrics_(metrics),
      unfinished_(task_.resume.empty() ? task_.sampling.n : static_cast<int>(task_.resume.size())) {
  choices_.reserve(task_.sampling.n);
  while (std::ssize(choices_) < task_.sampling.n) {
    choices_.push_back(
        {.reasoning = chat::ReasoningSkipper(task_.sampling, task_.sampling.reasoning_start),
         .stops = StopStrings(task_.sampling.stop),
         .finished = !task_.resume.empty()});
  }
  for (const ResumedChoice& resumed : task_.resume) resume(resumed, outputs);
}

// The client has the text that these tokens settle. What they leave held back is still to be sent.
void RequestState::resume(const ResumedChoice& resumed, std::vector<Output>& outputs) {
  Choice& choice = choices_[resumed.choice];
  choice.finished = false;
  Output sent{.request = task_.id, .choice = resumed.choice};
  for (size_t next = 0; next < resumed.tokens.size() && sent.finish_reason == FinishReason::none;
       ++next) {
    sent.finish_reason = task_.reason_after(resumed.tokens[next], static_cast<int>(next) + 1);
    add_token(choice, resumed.tokens[next], sent);
    write_text(choice, sent);
  }
  choice.resumed_text = std::exchange(sent.text, {});
  if (sent.finish_reason == FinishReason::none) return;
  sent.tokens.clear();
  sent.reasoning_tokens = 0;
  sent.resumed_text = std::move(choice.resumed_text);
  finish(choice, sent, Clock::now());
  outputs.push_back(std::move(sent));
}

void RequestState::add_token(Choice& choice, TokenId token, Output& output) const {
  choice.tokens.push_back(token);
  output.tokens = {token};
  if (std::ranges::count(task_.sampling.stop_token_ids, token) > 0) output.stop_token = token;
}

Request RequestState::remainder() const {
  Request request = request_of(task_);
  request.on_output = submission_.on_output;
  request.fingerprint = submission_.fingerprint;
  if (!has_output_ && task_.resume.empty()) return request;
  for (int index = 0; index < std::ssize(choices_); ++index) {
    if (!choices_[index].finished) request.resume.push_back({index, choices_[index].tokens});
  }
  return request;
}

std::optional<Output> RequestState::advance(Progress& progress, Clock::time_point now) {
  Choice& choice = choices_[progress.choice];
  if (choice.finished) return std::nullopt;
  cached_tokens_ = progress.cached_tokens;
  choice.preemptions = progress.preemptions;
  if (progress.routes) choice.routes = progress.routes;
  std::ranges::move(progress.prompt_logprobs, std::back_inserter(choice.prompt_logprobs));
  if (!progress.token && progress.finish_reason == FinishReason::none) return std::nullopt;

  Output output{.request = task_.id,
                .choice = progress.choice,
                .cached_tokens = cached_tokens_,
                .finish_reason = progress.finish_reason};
  if (!std::exchange(has_output_, true))
    metrics_.record_prompt(task_.input_length(), cached_tokens_);
  if (!choice.first_output) {
    choice.first_output = now;
    metrics_.record_first_output(seconds_between(submission_.arrival, now));
    output.prompt_logprobs = (task_.resume.empty() ? choices_.front() : choice).prompt_logprobs;
    output.resumed_text = std::exchange(choice.resumed_text, {});
  }
  // The tokens of one step share its time evenly.
  if (const auto& before = choice.latest_output) {
    now = *before + (now - *before) / (1 + progress.later_tokens);
  }
  if (progress.token) {
    metrics_.record_token(choice.latest_output ? seconds_between(*choice.latest_output, now) : -1);
    add_token(choice, *progress.token, output);
    if (progress.logprobs) output.logprobs.push_back(std::move(*progress.logprobs));
  }
  write_text(choice, output);
  choice.latest_output = now;
  if (output.finish_reason != FinishReason::none) finish(choice, output, now);
  return output;
}

// The text of a special token that is left out of the answer, if a stop string has it.
std::string RequestState::hidden_stop_text(const Choice& choice, TokenId token) const {
  if (!choice.detokenizer->skips(token) || choice.reasoning.is_reasoning()) return {};
  std::string text = tokenizer_->token_bytes(token);
  return choice.stops.mention(text) ? text : "";
}

void RequestState::write_text(Choice& choice, Output& output) const {
  if (!tokenizer_ || choice.tokens.empty()) return;
  if (!choice.detokenizer) {
    const auto before =
        std::span(task_.prompt).first(task_.begins_text() ? 0 : task_.prompt.size());
    choice.detokenizer.emplace(*tokenizer_, before, task_.sampling.skip_special_tokens,
                               /*verbatim=*/task_.grammar != nullptr);
  }
  // An end token has no text unless that is asked for, and a grammar may end with no token at all.
  const bool keeps_stop = task_.sampling.include_stop_str_in_output;
  const bool end_token =
      output.finish_reason == FinishReason::stop && (!keeps_stop || output.tokens.empty());
  const bool ends = output.finish_reason != FinishReason::none;
  const TokenId token = choice.tokens.back();
  const bool shown = std::ranges::count(task_.sampling.shown_tokens, token) > 0;
  const std::string hidden = end_token || shown ? "" : hidden_stop_text(choice, token);
  std::string piece = end_token ? "" : choice.detokenizer->push(token, shown || !hidden.empty());
  const bool may_stop = std::ssize(choice.tokens) > task_.sampling.min_tokens;
  // Byte tokens are held until their run ends, and a stop string must not wait for that.
  const std::string_view held = choice.detokenizer->held();
  const auto would_stop = [&] {
    std::string ignored;
    return choice.stops.would_stop(
        chat::ReasoningSkipper(choice.reasoning).push(piece + std::string(held), false, ignored));
  };
  if (ends || (may_stop && !held.empty() && would_stop())) piece += choice.detokenizer->finish();
  const bool was_reasoning = choice.reasoning.is_reasoning();
  const std::string answer = choice.reasoning.push(piece, ends, output.text);
  if (was_reasoning || choice.reasoning.is_reasoning()) {
    output.reasoning_tokens = static_cast<int>(output.tokens.size());
  }
  output.stop_string = choice.stops.push(answer, may_stop, output.text,
                                         answer.ends_with(hidden) ? hidden.size() : 0);
  if (output.stop_string) {
    if (keeps_stop) output.text += *output.stop_string;
    // `stop` promises that the answer fits its constraint, and one that is cut may not.
    const StructuredOutputs& form = task_.sampling.structured_outputs;
    const bool must_fit =
        task_.grammar && (form.calls.empty() || form.call_use != CallUse::among_text);
    output.finish_reason = must_fit ? FinishReason::length : FinishReason::stop;
  }
  if (ends) output.text += choice.stops.held();
}

void RequestState::finish(Choice& choice, Output& output, Clock::time_point now) {
  choice.finished = true;
  if (const auto routes = std::exchange(choice.routes, nullptr); routes && choice.first_output) {
    const ptrdiff_t end = task_.prompt_length() + std::ssize(choice.tokens) - 1;
    const auto first = std::min<ptrdiff_t>(task_.sampling.routed_experts_prompt_start, end);
    output.routed_experts.assign(routes->begin() + first * task_.routes,
                                 routes->begin() + end * task_.routes);
  }
  metrics_.record_finish(label_of(output.finish_reason));
  output.last = --unfinished_ == 0;
  if (choice.first_output) {
    metrics_.record_choice({.prompt_tokens = task_.input_length(),
                            .generation_tokens = static_cast<int>(choice.tokens.size()),
                            .queue_seconds = seconds_between(submission_.arrival, start_),
                            .prefill_seconds = seconds_between(start_, *choice.first_output),
                            .decode_seconds = seconds_between(*choice.first_output, now),
                            .cached_tokens = cached_tokens_,
                            .max_tokens = task_.max_tokens,
                            .preemptions = choice.preemptions});
  }
  if (!output.last || !has_output_) return;
  size_t longest = 0;
  for (const Choice& each : choices_) longest = std::max(longest, each.tokens.size());
  metrics_.record_request(static_cast<int>(longest), task_.sampling.n);
}

void RequestState::end(FinishReason reason, const std::string& error,
                       std::vector<Output>& outputs) {
  for (int index = 0; index < std::ssize(choices_); ++index) {
    if (choices_[index].finished) continue;
    outputs.push_back(
        {.request = task_.id,
         .choice = index,
         .text = choices_[index].stops.held().append(choices_[index].reasoning.held()),
         .cached_tokens = cached_tokens_,
         .finish_reason = reason,
         .error = error,
         .resumed_text = std::exchange(choices_[index].resumed_text, {})});
    finish(choices_[index], outputs.back(), Clock::now());
  }
}

}  // namespace lockstep
