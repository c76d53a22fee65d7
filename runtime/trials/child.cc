#include "runtime/trials/child.h"

#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <thread>
#include <utility>

#include "core/descriptor.h"

namespace lockstep::trials {

Child::Child(const std::vector<std::string>& arguments) {
  std::vector<char*> words(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) words[i] = const_cast<char*>(arguments[i].c_str());
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", errno_text());
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  const int error = posix_spawn(&process_, words[0], &actions, nullptr, words.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  output_ = ends[0];
  if (error == 0) return;
  close(output_);
  fail("cannot run {}: {}", arguments[0], std::generic_category().message(error));
}

Child::~Child() {
  stop();
  close(output_);
}

std::optional<std::string> Child::read_line(std::chrono::milliseconds patience) {
  while (unread_.find('\n') == std::string::npos) {
    pollfd wanted{.fd = output_, .events = POLLIN};
    if (ended_ || poll(&wanted, 1, static_cast<int>(patience.count())) <= 0) return std::nullopt;
    std::array<char, 4096> piece{};
    const ssize_t count = read(output_, piece.data(), piece.size());
    if (count > 0) unread_.append(piece.data(), count);
    ended_ = count == 0 || (count < 0 && errno != EINTR);
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

int Child::stop() {
  const pid_t process = std::exchange(process_, 0);
  if (process == 0) return 0;
  if (!ended_) kill(process, SIGKILL);
  // A driver may take long to let go. And a host that ignores SIGCHLD has no child to wait for.
  constexpr int kMostWaits = 3000;
  int status = 0;
  for (int waits = 0; waits < kMostWaits && waitpid(process, &status, WNOHANG) == 0; ++waits)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

}  // namespace lockstep::trials
