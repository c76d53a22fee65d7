#include "launch/openai/mailbox.h"

#include <algorithm>
#include <iterator>

#include "launch/openai/request.h"

namespace lockstep::openai {
namespace {

constexpr uint64_t kMaxUnreadBytes = uint64_t{1} << 20;

uint64_t event_bytes(const Output& output) { return sizeof(Delivery) + reply_bytes(output); }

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

Mailbox::Mailbox(Engine& engine, const ParsedRequest& request, ReplyBudget* total,
                 std::function<void()> on_ready)
    : engine_(engine),
      streams_(request.stream),
      unfinished_prompts_(std::ranges::count(request.prompts, false, &Prompt::finished)),
      claim_(total),
      on_ready_(std::move(on_ready)) {
  claim_.grow(echoed_bytes(request));
}

void Mailbox::expect(std::vector<RequestId> requests) {
  const std::lock_guard lock(mutex_);
  requests_ = std::move(requests);
  if (paused_) set_paused(true);
}

void Mailbox::set_paused(bool paused) {
  paused_ = paused;
  for (const RequestId request : requests_) engine_.set_paused(request, paused);
}

void Mailbox::put(size_t prompt, Output output) {
  {
    const std::lock_guard lock(mutex_);
    if (output.last) --unfinished_prompts_;
    if (closed_) return;
    try {
      if (!store(prompt, std::move(output))) return;
    } catch (const std::exception&) {
      discard();
      failure_ = std::current_exception();
    }
  }
  const std::lock_guard lock(callback_mutex_);
  if (on_ready_) on_ready_();
}

bool Mailbox::store(size_t prompt, Output output) {
  if (streams_) {
    const uint64_t bytes = event_bytes(output);
    claim_.grow(bytes);
    unread_ += bytes;
    if (!paused_ && unread_ > kMaxUnreadBytes) set_paused(true);
    deliveries_.push_back({prompt, std::move(output)});
    return deliveries_.size() == 1;
  }
  claim_.grow(reply_bytes(output));
  Output& choice = growing_[{prompt, output.choice}];
  extend(choice, std::move(output));
  if (unfinished_prompts_ > 0) return false;
  for (auto& [key, whole] : growing_) deliveries_.push_back({key.first, std::move(whole)});
  growing_.clear();
  return true;
}

std::optional<Delivery> Mailbox::take() {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (deliveries_.empty()) return std::nullopt;
  Delivery next = std::move(deliveries_.front());
  deliveries_.pop_front();
  if (!streams_) return next;
  const uint64_t bytes = event_bytes(next.output);
  claim_.shrink(bytes);
  unread_ -= bytes;
  if (paused_ && unread_ <= kMaxUnreadBytes / 2) set_paused(false);
  return next;
}

bool Mailbox::ready() const {
  const std::lock_guard lock(mutex_);
  return failure_ || !deliveries_.empty();
}

bool Mailbox::complete() const {
  const std::lock_guard lock(mutex_);
  return unfinished_prompts_ == 0;
}

uint64_t Mailbox::bytes() const {
  const std::lock_guard lock(mutex_);
  return claim_.bytes();
}

void Mailbox::discard() {
  closed_ = true;
  growing_.clear();
  deliveries_.clear();
  claim_.shrink(claim_.bytes());
}

void Mailbox::close() {
  const std::scoped_lock lock(mutex_, callback_mutex_);
  discard();
  on_ready_ = nullptr;
}

}  // namespace lockstep::openai
