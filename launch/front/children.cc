#include "launch/front/children.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <utility>

#include "core/descriptor.h"
#include "launch/front/dispatcher.h"

namespace lockstep::front {
namespace {

using namespace std::chrono_literals;

constexpr int kReport = 3;
constexpr auto kLongestPause = 30s;
constexpr auto kTimeToExit = 5s;

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Runs between `fork` and `exec`, where nothing may allocate.
[[noreturn]] void become_replica(int report, char* const* words, char* const* environment) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setsid();  // Ctrl-C is for the front, which needs its replicas while it drains.
  dup2(report, kReport);
  fcntl(kReport, F_SETFD, 0);
  // A client's socket would stay open for as long as this process lived.
  if (syscall(SYS_close_range, kReport + 1, UINT_MAX, 0) != 0) {
    for (long file = sysconf(_SC_OPEN_MAX); file > kReport; --file) close(static_cast<int>(file));
  }
  execve(words[0], words, environment);
  _exit(127);
}

}  // namespace

Children::Children(const FrontOptions& options, const std::string& key, Dispatcher& dispatcher,
                   Logger log)
    : options_(options),
      dispatcher_(dispatcher),
      log_(std::move(log)),
      program_(std::filesystem::read_symlink("/proc/self/exe")),
      environment_{"LOCKSTEP_STANDALONE=1", "LOCKSTEP_REPLICA_KEY=" + key},
      children_(options.replicas) {
  for (char* const* variable = environ; *variable != nullptr; ++variable) {
    const std::string_view entry = *variable;
    if (entry.starts_with("LOCKSTEP_STANDALONE=") || entry.starts_with("LOCKSTEP_REPLICA"))
      continue;
    environment_.emplace_back(entry);
  }
}

Children::~Children() {
  for (const Child& child : children_) {
    if (child.process > 0) kill(child.process, SIGTERM);
  }
  const Clock::time_point deadline = Clock::now() + kTimeToExit;
  for (const Child& child : children_) {
    while (child.process > 0 && waitpid(child.process, nullptr, WNOHANG) == 0) {
      if (Clock::now() > deadline) kill(child.process, SIGKILL);
      std::this_thread::sleep_for(10ms);
    }
    if (child.report >= 0) close(child.report);
  }
}

void Children::tend() {
  for (size_t index = 0; index < children_.size(); ++index) {
    Child& child = children_[index];
    if (child.process == 0) {
      if (Clock::now() >= child.start) start(index);
      continue;
    }
    if (child.report >= 0) read_report(index);
    if (dispatcher_.is_up(index)) child.served = child.ever_served = true;
    if (int status = 0; waitpid(child.process, &status, WNOHANG) > 0) {
      bury(index, status);
      continue;
    }
    const Seconds silence =
        child.report >= 0 ? Clock::now() - child.start : dispatcher_.silence_of(index);
    if (silence.count() > options_.hung_seconds) kill(child.process, SIGKILL);
  }
}

void Children::start(size_t index) {
  std::vector<std::string> words = options_.arguments;
  words.insert(words.begin(), program_);
  std::vector<std::string> environment = environment_;
  environment.push_back(fmt::format("LOCKSTEP_REPLICA={}/{}", index, children_.size()));
  const std::vector<char*> word_list = pointers_to(words);
  const std::vector<char*> variable_list = pointers_to(environment);

  Child& child = children_[index];
  std::array<int, 2> ends = {-1, -1};
  const pid_t process = pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0 ? fork() : -1;
  if (process == 0) become_replica(ends[1], word_list.data(), variable_list.data());
  if (process < 0) {
    log_.warn("cannot start replica {}: {}; trying again", index, errno_text());
    for (const int end : ends) close(end);
    child.start = Clock::now() + 1s;
    return;
  }
  close(ends[1]);
  child.process = process;
  child.report = ends[0];
  child.start = Clock::now();
  log_.info("replica {} is process {}", index, process);
}

void Children::read_report(size_t index) {
  Child& child = children_[index];
  std::array<char, 256> url{};
  const ssize_t size = read(child.report, url.data(), url.size());
  if (size <= 0) return;
  close(std::exchange(child.report, -1));
  dispatcher_.set_url(index, std::string(url.data(), size));
}

void Children::bury(size_t index, int status) {
  Child& child = children_[index];
  child.process = 0;
  if (child.report >= 0) close(std::exchange(child.report, -1));
  dispatcher_.set_url(index, {});
  const bool exited = WIFEXITED(status);
  const std::string ending = exited ? fmt::format("exited with status {}", WEXITSTATUS(status))
                                    : fmt::format("was killed by signal {}", WTERMSIG(status));
  const bool failed = exited && WEXITSTATUS(status) != 0;
  const bool none_served = std::ranges::none_of(children_, &Child::ever_served);
  if (!child.ever_served && (failed || none_served)) {
    throw Error(
        failed && WEXITSTATUS(status) == 2 ? ErrorCode::invalid_argument : ErrorCode::failed,
        fmt::format("replica {} {} before it had loaded the model", index, ending));
  }
  child.pause = std::exchange(child.served, false)
                    ? 0s
                    : std::clamp<std::chrono::seconds>(2 * child.pause, 1s, kLongestPause);
  child.start = Clock::now() + child.pause;
  dispatcher_.count_restart(index);
  log_.warn("replica {} {}; starting it again in {} s", index, ending, child.pause.count());
}

std::optional<Seat> Seat::read() {
  const char* place = std::getenv("LOCKSTEP_REPLICA");
  const char* key = std::getenv("LOCKSTEP_REPLICA_KEY");
  if (!place || !key) return std::nullopt;
  return Seat{static_cast<int>(std::strtol(place, nullptr, 10)), key};
}

void Seat::report(const std::string& url) {
  if (write(kReport, url.data(), url.size()) < 0) fail("the front has gone: {}", errno_text());
  close(kReport);
}

}  // namespace lockstep::front
