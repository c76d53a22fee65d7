// Preloaded into the program, it makes one moment of its work on files go wrong.
//
// FAULT_FOLDER: only files under it count. FAULT_AT: which change to them, from 1. FAULT is
//   kill      the process is killed, half way through the change if that is a write
//   full      from then on the disk is full
//   stop      the process is stopped before the change, until it is sent SIGCONT
//   no-locks  locking fails throughout, as on some cluster file systems

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

std::atomic<long> changes = 0;

const char* setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool is_watched(std::string_view path) { return path.starts_with(setting("FAULT_FOLDER")); }

bool is_watched(int file) {
  char link[64];
  char path[4096];
  std::snprintf(link, sizeof(link), "/proc/self/fd/%d", file);
  const ssize_t size = ::readlink(link, path, sizeof(path));
  return size > 0 && is_watched({path, static_cast<size_t>(size)});
}

/// Counts a change, and says whether the disk is full. `begin` does a part of the change.
template <typename Begin>
bool is_full(const Begin& begin) {
  const std::string_view fault = setting("FAULT");
  const long at = std::strtol(setting("FAULT_AT"), nullptr, 10);
  const long change = ++changes;
  if (change == at && fault == "stop") {
    std::raise(SIGSTOP);
  } else if (change == at) {
    begin();
    if (fault == "kill") std::raise(SIGKILL);
  }
  return fault == "full" && change >= at;
}

void count() {
  is_full([] {});
}

int failure(int code) {
  errno = code;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility push(default)
extern "C" {

ssize_t write(int file, const void* bytes, size_t size) {
  const auto put = [&](size_t part) { return ::syscall(SYS_write, file, bytes, part); };
  return is_watched(file) && is_full([&] { put(size / 2); }) ? failure(ENOSPC) : put(size);
}

int fsync(int file) {
  if (is_watched(file) && is_full([] {})) return failure(ENOSPC);
  return static_cast<int>(::syscall(SYS_fsync, file));
}

int ftruncate(int file, off_t size) noexcept {
  if (is_watched(file)) count();
  return static_cast<int>(::syscall(SYS_ftruncate, file, size));
}

int rename(const char* from, const char* to) noexcept {
  if (is_watched(to)) count();
  return ::renameat(AT_FDCWD, from, AT_FDCWD, to);
}

int flock(int file, int operation) noexcept {
  if (std::string_view(setting("FAULT")) == "no-locks") return failure(ENOSYS);
  if (is_watched(file)) count();
  return static_cast<int>(::syscall(SYS_flock, file, operation));
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
