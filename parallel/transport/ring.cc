#include "parallel/transport/ring.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace lockstep {
namespace {

struct Inbox {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Message> messages;
};

class ThreadRing final : public Ring {
 public:
  ThreadRing(std::shared_ptr<Inbox> own, std::shared_ptr<Inbox> next, std::function<void()> poll)
      : own_(std::move(own)), next_(std::move(next)), poll_(std::move(poll)) {}

  void send(Message message) override {
    {
      const std::scoped_lock lock(next_->mutex);
      next_->messages.push_back(std::move(message));
    }
    next_->filled.notify_one();
  }

  void flush() override {}

  Message receive() override {
    constexpr std::chrono::milliseconds kRecheck{250};
    std::unique_lock lock(own_->mutex);
    while (!own_->filled.wait_for(lock, kRecheck, [&] { return !own_->messages.empty(); })) {
      lock.unlock();
      poll_();
      lock.lock();
    }
    Message message = std::move(own_->messages.front());
    own_->messages.pop_front();
    return message;
  }

 private:
  std::shared_ptr<Inbox> own_;
  std::shared_ptr<Inbox> next_;
  std::function<void()> poll_;
};

}  // namespace

std::vector<std::unique_ptr<Ring>> make_thread_ring(int count,
                                                    const std::function<void(int place)>& poll) {
  std::vector<std::shared_ptr<Inbox>> inboxes(count);
  for (auto& inbox : inboxes) inbox = std::make_shared<Inbox>();
  std::vector<std::unique_ptr<Ring>> places;
  places.reserve(count);
  for (int place = 0; place < count; ++place) {
    places.push_back(std::make_unique<ThreadRing>(
        inboxes[place], inboxes[(place + count - 1) % count], [poll, place] { poll(place); }));
  }
  return places;
}

}  // namespace lockstep
