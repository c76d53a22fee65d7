#include "runtime/python/stream.h"

#include <nanobind/stl/shared_ptr.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/fail.h"
#include "runtime/python/requests.h"

namespace lockstep::python {

namespace nb = nanobind;

Doorbell::Doorbell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) fail("cannot make an eventfd: {}", std::generic_category().message(errno));
}

Doorbell::~Doorbell() { close(descriptor_); }

void Doorbell::ring(int64_t key) {
  const std::scoped_lock lock(mutex_);
  if (keys_.empty()) eventfd_write(descriptor_, 1);
  keys_.push_back(key);
}

nb::list Doorbell::take() {
  std::unique_lock lock(mutex_);
  eventfd_t rings = 0;
  eventfd_read(descriptor_, &rings);
  const std::vector<int64_t> keys = std::exchange(keys_, {});
  lock.unlock();
  nb::list list;
  for (const int64_t key : keys) list.append(key);
  return list;
}

/// The engine's callback holds this, since an aborted request still gets its last output.
struct Stream::Unread {
  void add(Output output) {
    const std::scoped_lock lock(mutex);
    if (choices.empty()) doorbell->ring(key);
    Output& so_far = choices[output.choice];
    so_far.append(std::move(output));
  }

  std::shared_ptr<Doorbell> doorbell;
  int64_t key = 0;
  std::mutex mutex;
  std::map<int, Output> choices;
};

Stream::Stream(Doorbell& doorbell, int64_t key) : unread_(std::make_shared<Unread>()) {
  unread_->doorbell = doorbell.shared_from_this();
  unread_->key = key;
}

void Stream::submit(Engine& engine, Request request, const std::optional<ChatParser>& parser) {
  parser_ = parser;
  request.abandoned = aborted_.get_token();
  request.on_output = [unread = unread_](Output output) { unread->add(std::move(output)); };
  const int choices = request.sampling.n;
  try {
    id_ = [&] {
      const nb::gil_scoped_release release;
      return engine.submit(std::move(request));
    }();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unavailable || !aborted_.stop_requested()) throw;
    for (int choice = 0; choice < choices; ++choice) {
      unread_->add({.choice = choice,
                    .finish_reason = FinishReason::cancelled,
                    .last = choice + 1 == choices});
    }
  }
  if (aborted_.stop_requested()) abort(engine);
}

void Stream::abort(Engine& engine) {
  aborted_.request_stop();
  if (id_) engine.cancel(*id_);
}

nb::list Stream::take() {
  std::unique_lock lock(unread_->mutex);
  const std::map<int, Output> choices = std::exchange(unread_->choices, {});
  lock.unlock();
  nb::list list;
  for (const auto& [choice, output] : choices) {
    if (output.finish_reason == FinishReason::error) fail("{}", output.error);
    list.append(
        to_dict(output, parser_ ? &parsers_.try_emplace(choice, *parser_).first->second : nullptr));
  }
  return list;
}

void bind_streams(nb::module_& module) {
  // It is made here and not by Python, so that the engine's thread can drop the last reference.
  nb::class_<Doorbell>(module, "Doorbell")
      .def_static("open", [] { return std::make_shared<Doorbell>(); })
      .def("fileno", &Doorbell::fileno)
      .def("take", &Doorbell::take);
  nb::class_<Stream>(module, "Stream").def(nb::init<Doorbell&, int64_t>());
}

}  // namespace lockstep::python
