#include "tests/cuda_emulator/device/device.h"

#include <algorithm>
#include <array>

#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {
namespace {

thread_local Device* selected = nullptr;

}  // namespace

Device& Device::at(int ordinal) {
  // Never destroyed: streams may still be running when the process exits.
  static const auto devices = [] {
    std::array<Device*, kMaxDevices> all{};
    for (int i = 0; i < kMaxDevices; ++i) all[i] = new Device(i);
    return all;
  }();
  const int count = static_cast<int>(visible_devices().size());
  require(count > 0, cudaErrorNoDevice, "");
  require(ordinal >= 0 && ordinal < count, cudaErrorInvalidDevice, "");
  return *devices[ordinal];
}

Device& Device::current() { return at(current_ordinal()); }

int Device::current_ordinal() { return selected != nullptr ? selected->ordinal() : 0; }

void Device::make_current() {
  require(!is_taken(physical_index()), cudaErrorDevicesUnavailable,
          "this makes a context on device {}, which another process has to itself", ordinal_);
  selected = this;
}

Device* Device::context() { return selected; }

void Device::set_context(Device* device) { selected = device; }

int Device::physical_index() const { return visible_devices().at(ordinal_); }

std::shared_ptr<Stream> Device::make_stream(bool blocking) {
  auto stream = std::make_shared<Stream>(*this);
  const std::lock_guard lock(mutex_);
  std::erase_if(streams_, [](const KnownStream& known) { return known.stream.expired(); });
  streams_.push_back({stream, blocking});
  return stream;
}

std::vector<Milestone> Device::ends(bool only_blocking) {
  std::vector<Milestone> ends = {legacy_->end()};
  const std::lock_guard lock(mutex_);
  for (const KnownStream& known : streams_) {
    const auto stream = known.stream.lock();
    if (stream && (known.blocking || !only_blocking)) ends.push_back(stream->end());
  }
  return ends;
}

Milestone Device::push(Stream& stream, const Operation& operation) {
  std::vector<Milestone> earlier = ends(true);
  if (&stream != legacy_.get()) {
    const auto is_this = [&](const Milestone& end) { return end.stream.get() == &stream; };
    earlier.resize(std::ranges::any_of(earlier, is_this) ? 1 : 0);
  }
  for (const Milestone& end : earlier) {
    if (end.stream.get() != &stream) stream.push({[end] { end.wait(); }});
  }
  return stream.push(operation);
}

void Device::synchronize() {
  const std::vector<Milestone> all = ends(false);
  for (const Milestone& end : all) end.demand();
  for (const Milestone& end : all) end.wait();
}

void Device::execute(const std::function<void()>& operation) {
  if (fault_ != cudaSuccess) return;
  try {
    operation();
  } catch (const Failure<cudaError_t>& failure) {
    report(fmt::format("device {}", ordinal_), failure.what());
    fault_ = failure.status();
  }
}

void Device::throw_if_faulted() const { require(fault_ == cudaSuccess, fault_.load(), ""); }

void Device::reset() {
  synchronize();
  fault_ = cudaSuccess;
  const std::lock_guard lock(mutex_);
  shared_limits_.clear();
}

size_t Device::shared_limit(const void* kernel) {
  const std::lock_guard lock(mutex_);
  return shared_limits_.try_emplace(kernel, kSharedBytesWithoutOptIn).first->second;
}

void Device::set_shared_limit(const void* kernel, size_t bytes) {
  const std::lock_guard lock(mutex_);
  shared_limits_[kernel] = bytes;
}

int Device::capability() const { return compute_capability(physical_index()); }

size_t Device::max_shared_bytes() const {
  const int chip = capability();
  return size_t{chip == 90 || chip == 100 ? 227U : chip == 80 ? 163U : chip < 80 ? 64U : 99U} << 10;
}

}  // namespace lockstep::emulator
