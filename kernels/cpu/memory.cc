#include "kernels/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/thread_pool.h"

namespace lockstep::cpu {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kArenaChunk = size_t{64} << 20;
/// `MADV_POPULATE_WRITE`. Before Linux 5.14 it is refused, and the pages come as they are used.
constexpr int kPopulateForWriting = 23;

[[noreturn]] void out_of_memory(size_t bytes) {
  fail(
      "cannot allocate {} bytes of host memory, with {} available; free some, or use a smaller "
      "model or cache",
      bytes, std::min(available_memory(), mappable_memory()));
}

Buffer allocate_from_heap(size_t bytes) {
  void* data = std::aligned_alloc(kAlignment, round_up(std::max<size_t>(bytes, 1), kAlignment));
  if (data == nullptr) out_of_memory(bytes);
  return {static_cast<std::byte*>(data), [](std::byte* owned) { std::free(owned); }};
}

Buffer map_pages(size_t bytes, bool sparse) {
  const size_t mapped = bytes + kHugePage;
  if (mapped < bytes) out_of_memory(bytes);
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (sparse ? MAP_NORESERVE : 0), -1, 0);
  if (start == MAP_FAILED) out_of_memory(bytes);
  const auto address = reinterpret_cast<uintptr_t>(start);
  std::byte* data = static_cast<std::byte*>(start) + (round_up(address, kHugePage) - address);
  // This is only advice: a kernel without huge pages refuses it, and all still works.
  madvise(data, bytes, sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return {data, [start, mapped](std::byte*) { munmap(start, mapped); }};
}

}  // namespace

Buffer allocate(size_t bytes, Memory kind) {
  return bytes < kHugePage ? allocate_from_heap(bytes) : map_pages(bytes, kind == Memory::cache);
}

std::shared_ptr<std::byte> WeightArena::take(size_t bytes) {
  if (bytes > kArenaChunk / 4) {
    const std::shared_ptr<std::byte[]> own = allocate(bytes, Memory::device);
    return {own, own.get()};
  }
  if (!chunk_ || used_ + bytes > kArenaChunk) {
    chunk_ = allocate(kArenaChunk, Memory::device);
    used_ = resident_ = 0;
  }
  std::byte* data = chunk_.get() + used_;
  used_ += round_up(bytes, kAlignment);
  return {chunk_, data};
}

void WeightArena::fault_in(ThreadPool& pool) {
  if (used_ <= resident_) return;
  // A tiny model gets no page that it will not use, and nor does the end that a chunk may leave.
  const size_t ahead = std::min(resident_ + pool.size() * kHugePage, 2 * resident_);
  const size_t end = std::max(round_up(used_, kHugePage), std::min(ahead, kArenaChunk * 3 / 4));
  std::byte* first = chunk_.get() + resident_;
  const auto pages = static_cast<int>((end - resident_) / kHugePage);
  pool.run(pages, [first](int page, int /*thread*/) {
    madvise(first + page * kHugePage, kHugePage, kPopulateForWriting);
  });
  resident_ = end;
}

void Workspace::grow(size_t bytes) {
  if (bytes <= capacity_) return;
  const size_t capacity = std::bit_ceil(std::max(bytes, 4 * kHugePage));
  buffer_ = allocate(capacity, Memory::device);
  capacity_ = capacity;
}

}  // namespace lockstep::cpu
