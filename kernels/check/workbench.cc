#include "kernels/check/workbench.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/dtype.h"

namespace lockstep {
namespace {

constexpr size_t kGuardBytes = 256;
constexpr size_t kLeastStagingBytes = size_t{1} << 20;
constexpr std::byte kBlankByte{0xff};

}  // namespace

Workbench::~Workbench() {
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the check has thrown already.
  }
}

std::byte* Workbench::blank(size_t bytes, size_t lead) {
  const std::vector<std::byte> filler(bytes + 2 * kGuardBytes, kBlankByte);
  Buffer buffer =
      backend_.allocate(lead + filler.size(), lead > 0 ? Memory::cache : Memory::device);
  std::byte* data = buffer.get() + lead + kGuardBytes;
  allocations_.push_back({std::move(buffer), data, bytes});
  write(filler.data(), data - kGuardBytes, filler.size());
  return data;
}

Rows Workbench::rows(const Values& values, DType type, int count, int width, int gap) {
  const int64_t stride = width + gap;
  Values spread(count * stride, kBlank);
  for (size_t i = 0; i < values.size(); ++i) spread[i / width * stride + i % width] = values[i];
  return {put(spread, type), type, count, width, stride};
}

void* Workbench::put(const Values& values, DType type) {
  std::vector<std::byte> stored(values.size() * size_of(type));
  if (type == DType::uint8) {
    std::ranges::transform(values, stored.begin(),
                           [](double value) { return std::byte{value > 0}; });
  } else {
    convert(values.data(), DType::float64, stored.data(), type, values.size());
  }
  return put(stored);
}

Values Workbench::get(const Rows& rows) {
  const Values spread = get(rows.data, rows.dtype, rows.count * rows.stride);
  Values values;
  for (size_t i = 0; i < spread.size(); ++i) {
    if (static_cast<int64_t>(i) % rows.stride < rows.width) {
      values.push_back(spread[i]);
    } else if (!std::isnan(spread[i])) {
      gaps_blank_ = false;
    }
  }
  return values;
}

Values Workbench::get(const void* device, DType type, size_t count) {
  const auto stored = get(static_cast<const std::byte*>(device), count * size_of(type));
  Values values(count);
  convert(stored.data(), type, values.data(), DType::float64, count);
  return values;
}

void Workbench::check_guards(CheckResult& result) {
  result.expect(gaps_blank_, "the gap between two rows was written");
  for (const Allocation& tensor : allocations_) {
    for (const std::byte* guard : {tensor.data - kGuardBytes, tensor.data + tensor.bytes}) {
      if (std::ranges::count(get(guard, kGuardBytes), kBlankByte) == kGuardBytes) continue;
      result.expect(false, fmt::format("the guard {} a tensor of {} bytes was written",
                                       guard < tensor.data ? "before" : "after", tensor.bytes));
    }
  }
}

void Workbench::write(const void* host, void* device, size_t bytes) {
  if (bytes == 0) return;
  std::byte* staging = stage(bytes);
  std::memcpy(staging, host, bytes);
  backend_.upload(staging, device, bytes);
}

void Workbench::read(const void* device, void* host, size_t bytes) {
  if (bytes == 0) return;
  std::byte* staging = stage(bytes);
  backend_.download(device, staging, bytes);
  wait();
  std::memcpy(host, staging, bytes);
}

std::byte* Workbench::stage(size_t bytes) {
  if (staged_bytes_ > 0 && staged_bytes_ + bytes > staging_bytes_) wait();
  if (bytes > staging_bytes_) {
    const size_t room = std::max(2 * bytes, kLeastStagingBytes);
    staging_ = backend_.allocate(room, Memory::staging);
    staging_bytes_ = room;
  }
  return &staging_[std::exchange(staged_bytes_, staged_bytes_ + bytes)];
}

void Workbench::wait() {
  const auto event = backend_.make_event();
  event->record();
  event->wait([] {});
  staged_bytes_ = 0;
}

}  // namespace lockstep
