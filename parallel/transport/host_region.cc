#include "parallel/transport/host_region.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <random>
#include <string_view>
#include <utility>

#include "parallel/transport/agreement.h"
#include "parallel/transport/shared_memory.h"

namespace lockstep {
namespace {

std::shared_ptr<void> open_region(const std::string& name, bool create, size_t bytes) {
  const char* wanted = std::getenv("LOCKSTEP_SHARED_MEMORY");
  if (wanted && std::string_view(wanted) == "0") return nullptr;
  const int descriptor = shm_open(name.c_str(), create ? O_RDWR | O_CREAT | O_EXCL : O_RDWR, 0600);
  if (descriptor < 0) return nullptr;
  // Reserving the pages turns a full /dev/shm into an error here, and not a SIGBUS later.
  const bool reserved = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes)) == 0;
  auto region = reserved ? map_shared_region(descriptor, bytes) : nullptr;
  close(descriptor);
  return region;
}

}  // namespace

std::shared_ptr<void> share_region(Communicator& ranks, size_t bytes) {
  const bool first = ranks.rank() == 0;
  std::string name = fmt::format("/lockstep-{}-{:x}", getpid(), std::random_device()());
  const auto unlink = [](const std::string* file) { shm_unlink(file->c_str()); };
  const std::unique_ptr<const std::string, decltype(unlink)> guard(first ? &name : nullptr, unlink);
  std::shared_ptr<void> region = first ? open_region(name, true, bytes) : nullptr;
  broadcast_text(ranks, name);
  if (!first) region = open_region(name, false, bytes);
  double missing = region ? 0 : 1;
  ranks.all_reduce(&missing, 1, DType::float64);
  return missing == 0 ? region : nullptr;
}

std::unique_ptr<Communicator> prefer_shared_memory(std::unique_ptr<Communicator> ranks,
                                                   std::function<void()> poll) {
  auto region = share_region(*ranks, shared_region_bytes(ranks->size()));
  if (!region) return ranks;
  return make_shared_memory_communicator(std::move(region), ranks->rank(), ranks->size(),
                                         std::move(poll));
}

}  // namespace lockstep
