#include "launch/openai/output_collector.h"

#include <algorithm>

#include "launch/openai/request.h"

namespace lockstep::openai {
namespace {

constexpr uint64_t kMaxUnreadBytes = uint64_t{1} << 20;

uint64_t event_bytes(const Output& output) { return sizeof(Delivery) + reply_bytes(output); }

}  // namespace

OutputCollector::OutputCollector(Engine& engine, const ParsedRequest& request, ByteBudget* total,
                                 std::function<void()> on_ready)
    : engine_(engine),
      streams_(request.stream),
      unfinished_prompts_(std::ranges::count(request.prompts, false, &Prompt::finished)),
      claim_(total),
      on_ready_(std::move(on_ready)) {
  grow_reply(claim_, echoed_bytes(request));
}

void OutputCollector::expect(std::vector<RequestId> requests) {
  const std::lock_guard lock(mutex_);
  requests_ = std::move(requests);
  if (paused_) set_paused(true);
}

void OutputCollector::set_paused(bool paused) {
  paused_ = paused;
  for (const RequestId request : requests_) engine_.set_paused(request, paused);
}

void OutputCollector::put(size_t prompt, Output output) {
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

bool OutputCollector::store(size_t prompt, Output output) {
  if (streams_) {
    const uint64_t bytes = event_bytes(output);
    grow_reply(claim_, bytes);
    unread_ += bytes;
    if (!paused_ && unread_ > kMaxUnreadBytes) set_paused(true);
    deliveries_.push_back({prompt, std::move(output)});
    return deliveries_.size() == 1;
  }
  grow_reply(claim_, reply_bytes(output));
  Output& choice = growing_[{prompt, output.choice}];
  choice.append(std::move(output));
  if (unfinished_prompts_ > 0) return false;
  for (auto& [key, whole] : growing_) deliveries_.push_back({key.first, std::move(whole)});
  growing_.clear();
  return true;
}

std::optional<Delivery> OutputCollector::take() {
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

bool OutputCollector::ready() const {
  const std::lock_guard lock(mutex_);
  return failure_ || !deliveries_.empty();
}

bool OutputCollector::complete() const {
  const std::lock_guard lock(mutex_);
  return unfinished_prompts_ == 0;
}

uint64_t OutputCollector::bytes() const {
  const std::lock_guard lock(mutex_);
  return claim_.bytes();
}

void OutputCollector::discard() {
  closed_ = true;
  growing_.clear();
  deliveries_.clear();
  claim_.shrink(claim_.bytes());
}

void OutputCollector::close() {
  const std::scoped_lock lock(mutex_, callback_mutex_);
  discard();
  on_ready_ = nullptr;
}

}  // namespace lockstep::openai
