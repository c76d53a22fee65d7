#include "runtime/generation.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/admission.h"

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

Generation::Generation(Submission submission, const Tokenizer* tokenizer, Metrics& metrics,
                       std::vector<Output>& outputs)
    : submission_(std::move(submission)),
      task_(*submission_.task),
      tokenizer_(tokenizer),
      metrics_(metrics),
      unfinished_(task_.resume.empty() ? task_.sampling.n : static_cast<int>(task_.resume.size())) {
  choices_.reserve(task_.sampling.n);
  while (std::ssize(choices_) < task_.sampling.n) {
    choices_.push_back(
        {.stops = StopStrings(task_.sampling.stop), .finished = !task_.resume.empty()});
  }
  for (const ResumedChoice& resumed : task_.resume) resume(resumed, outputs);
}

// The client has the text that these tokens settle. What they leave held back is still to be sent.
void Generation::resume(const ResumedChoice& resumed, std::vector<Output>& outputs) {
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
  sent.resumed_text = std::move(choice.resumed_text);
  finish(choice, sent, Clock::now());
  outputs.push_back(std::move(sent));
}

void Generation::add_token(Choice& choice, TokenId token, Output& output) const {
  choice.tokens.push_back(token);
  output.tokens = {token};
  if (std::ranges::count(task_.sampling.stop_token_ids, token) > 0) output.stop_token = token;
}

Request Generation::remainder() const {
  Request request = request_of(task_);
  request.on_output = submission_.on_output;
  if (!first_output_ && task_.resume.empty()) return request;
  for (int index = 0; index < std::ssize(choices_); ++index) {
    if (!choices_[index].finished) request.resume.push_back({index, choices_[index].tokens});
  }
  return request;
}

std::optional<Output> Generation::advance(Progress& progress, Clock::time_point now) {
  Choice& choice = choices_[progress.choice];
  cached_tokens_ = progress.cached_tokens;
  std::ranges::move(progress.prompt_logprobs, std::back_inserter(choice.prompt_logprobs));
  if (!progress.token && progress.finish_reason == FinishReason::none) return std::nullopt;

  Output output{.request = task_.id,
                .choice = progress.choice,
                .cached_tokens = cached_tokens_,
                .finish_reason = progress.finish_reason};
  if (!first_output_) {
    first_output_ = now;
    metrics_.record_first_output(task_.input_length(), seconds_between(submission_.arrival, now));
  }
  if (!choice.latest_output) {
    output.prompt_logprobs = (task_.resume.empty() ? choices_.front() : choice).prompt_logprobs;
    output.resumed_text = std::exchange(choice.resumed_text, {});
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

void Generation::write_text(Choice& choice, Output& output) const {
  if (!tokenizer_ || choice.tokens.empty()) return;
  if (!choice.detokenizer) {
    const auto before =
        std::span(task_.prompt).first(task_.begins_text() ? 0 : task_.prompt.size());
    choice.detokenizer.emplace(*tokenizer_, before, task_.sampling.skip_special_tokens,
                               /*verbatim=*/task_.grammar != nullptr);
  }
  // An end token has no text, and a grammar may end with no token at all.
  const bool end_token = output.finish_reason == FinishReason::stop;
  const bool ends = output.finish_reason != FinishReason::none;
  const TokenId token = choice.tokens.back();
  const bool shown = std::ranges::count(task_.sampling.shown_tokens, token) > 0;
  std::string piece = end_token ? "" : choice.detokenizer->push(token, shown);
  const bool may_stop = std::ssize(choice.tokens) > task_.sampling.min_tokens;
  // Byte tokens are held until their run ends, and a stop string must not wait for that.
  const std::string_view held = choice.detokenizer->held();
  if (ends || (may_stop && !held.empty() && choice.stops.would_stop(piece + std::string(held)))) {
    piece += choice.detokenizer->finish();
  }
  output.stop_string = choice.stops.push(piece, may_stop, output.text);
  if (output.stop_string) {
    // `stop` promises that the answer fits its constraint, and one that is cut may not.
    output.finish_reason = task_.grammar ? FinishReason::length : FinishReason::stop;
  }
  if (ends) output.text += choice.stops.held();
}

void Generation::finish(Choice& choice, Output& output, Clock::time_point now) {
  choice.finished = true;
  metrics_.record_choice(label_of(output.finish_reason));
  output.last = --unfinished_ == 0;
  if (!output.last || !first_output_) return;
  RequestFigures figures{.prompt_tokens = task_.input_length(),
                         .queue_seconds = seconds_between(submission_.arrival, start_),
                         .prefill_seconds = seconds_between(start_, *first_output_),
                         .decode_seconds = seconds_between(*first_output_, now)};
  for (const Choice& each : choices_) {
    const auto generated = static_cast<int>(each.tokens.size());
    figures.generation_tokens += generated;
    figures.max_generation_tokens = std::max(figures.max_generation_tokens, generated);
  }
  metrics_.record_request(figures);
}

void Generation::end(FinishReason reason, const std::string& error, std::vector<Output>& outputs) {
  for (int index = 0; index < std::ssize(choices_); ++index) {
    if (choices_[index].finished) continue;
    outputs.push_back({.request = task_.id,
                       .choice = index,
                       .text = std::string(choices_[index].stops.held()),
                       .cached_tokens = cached_tokens_,
                       .finish_reason = reason,
                       .error = error,
                       .resumed_text = std::exchange(choices_[index].resumed_text, {})});
    finish(choices_[index], outputs.back(), Clock::now());
  }
}

}  // namespace lockstep
