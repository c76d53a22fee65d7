#include "launch/openai/mailbox.h"

#include <algorithm>
#include <iterator>

namespace lockstep::openai {
namespace {

template <typename T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

void extend(Output& whole, Output part) {
  whole.choice = part.choice;
  whole.text += part.text;
  whole.resumed_text += part.resumed_text;
  append(whole.tokens, part.tokens);
  append(whole.logprobs, part.logprobs);
  append(whole.prompt_logprobs, part.prompt_logprobs);
  whole.cached_tokens = std::max(whole.cached_tokens, part.cached_tokens);
  if (part.finish_reason == FinishReason::none) return;
  whole.finish_reason = part.finish_reason;
  whole.stop_string = std::move(part.stop_string);
  whole.stop_token = part.stop_token;
  whole.error = std::move(part.error);
}

}  // namespace

Mailbox::Mailbox(size_t prompts, bool streams, std::function<void()> on_ready)
    : streams_(streams), unfinished_prompts_(prompts), on_ready_(std::move(on_ready)) {}

void Mailbox::put(size_t prompt, Output output) {
  if (!store(prompt, std::move(output))) return;
  const std::lock_guard lock(callback_mutex_);
  if (on_ready_) on_ready_();
}

bool Mailbox::store(size_t prompt, Output output) {
  const std::lock_guard lock(mutex_);
  if (output.last) --unfinished_prompts_;
  if (streams_) {
    deliveries_.push_back({prompt, std::move(output)});
    return deliveries_.size() == 1;
  }
  Output& choice = growing_[{prompt, output.choice}];
  extend(choice, std::move(output));
  if (unfinished_prompts_ > 0) return false;
  for (auto& [key, whole] : growing_) deliveries_.push_back({key.first, std::move(whole)});
  growing_.clear();
  return true;
}

std::optional<Delivery> Mailbox::take() {
  const std::lock_guard lock(mutex_);
  if (deliveries_.empty()) return std::nullopt;
  Delivery next = std::move(deliveries_.front());
  deliveries_.pop_front();
  return next;
}

bool Mailbox::ready() const {
  const std::lock_guard lock(mutex_);
  return !deliveries_.empty();
}

bool Mailbox::complete() const {
  const std::lock_guard lock(mutex_);
  return unfinished_prompts_ == 0;
}

void Mailbox::close() {
  const std::lock_guard lock(callback_mutex_);
  on_ready_ = nullptr;
}

}  // namespace lockstep::openai
