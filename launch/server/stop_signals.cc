#include "launch/server/stop_signals.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <initializer_list>

namespace lockstep {
namespace {

// A signal handler can reach nothing but a global.
std::atomic<int> caught = 0;
std::atomic<int> reminded = 0;
static_assert(std::atomic<int>::is_always_lock_free);

void count(int signal) {
  if (signal == SIGUSR2) {
    reminded = 1;
  } else if (++caught >= 3) {
    std::_Exit(1);
  }
}

void handle_with(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) sigaction(signal, &action, nullptr);
}

}  // namespace

void ignore_stop_signals() { handle_with(SIG_IGN); }
void catch_stop_signals() { handle_with(count); }
int stop_signals_caught() { return std::max(caught.load(), reminded.load()); }

}  // namespace lockstep
