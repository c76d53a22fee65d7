#include "launch/cli/node_ranks.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <thread>

#include "core/fail.h"
#include "launch/server/stop_signals.h"

namespace lockstep::cli {
namespace {

using namespace std::chrono_literals;

/// INDEX/PARENT, in a child's environment.
constexpr const char* kSeat = "LOCKSTEP_NODE_SEAT";

}  // namespace

NodeRanks::~NodeRanks() {
  await_exits(1s);
  kill_all();
}

void NodeRanks::start(std::vector<std::string> arguments, int first_rank, int count) {
  arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe"));
  std::vector<char*> words(arguments.size() + 1);
  std::ranges::transform(arguments, words.begin(), [](std::string& word) { return word.data(); });
  for (int index = 1; index <= count; ++index) {
    std::string seat = fmt::format("{}={}/{}", kSeat, index, getpid());
    std::vector<char*> environment{seat.data()};
    for (char* const* variable = environ; *variable != nullptr; ++variable)
      environment.push_back(*variable);
    environment.push_back(nullptr);

    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    Child child{.rank = first_rank + index};
    const int error =
        posix_spawn(&child.process, words[0], &files, nullptr, words.data(), environment.data());
    posix_spawn_file_actions_destroy(&files);
    if (error != 0) {
      fail("cannot start rank {}: {}", child.rank, std::generic_category().message(error));
    }
    children_.push_back(child);
  }
}

void NodeRanks::check() {
  for (auto child = children_.begin(); child != children_.end(); ++child) {
    int status = 0;
    if (waitpid(child->process, &status, WNOHANG) == 0) continue;
    const int rank = child->rank;
    children_.erase(child);
    const bool misused = WIFEXITED(status) && WEXITSTATUS(status) == 2;
    throw Error(misused ? ErrorCode::invalid_argument : ErrorCode::failed,
                fmt::format("rank {} of this node ended before the job had met", rank));
  }
}

void NodeRanks::kill_all() {
  for (const Child& child : children_) kill(child.process, SIGKILL);
  await_exits(1s);
}

void NodeRanks::await_exits(std::chrono::seconds longest) {
  const auto has_ended = [](const Child& child) {
    return waitpid(child.process, nullptr, WNOHANG) != 0;
  };
  for (const auto limit = std::chrono::steady_clock::now() + longest;;) {
    std::erase_if(children_, has_ended);
    if (children_.empty() || std::chrono::steady_clock::now() > limit) return;
    std::this_thread::sleep_for(2ms);
  }
}

int NodeRanks::index() {
  const char* seat = std::getenv(kSeat);
  return seat ? static_cast<int>(std::strtol(seat, nullptr, 10)) : 0;
}

void NodeRanks::attach_to_parent() {
  ignore_stop_signals();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const char* seat = std::getenv(kSeat);
  const char* parent = seat ? std::strchr(seat, '/') : nullptr;
  if (!parent || std::strtol(parent + 1, nullptr, 10) != getppid()) {
    fail("the process that started this rank has ended");
  }
}

}  // namespace lockstep::cli
