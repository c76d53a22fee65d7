#include <csignal>
#include <string>
#include <utility>
#include <vector>

#include "launch/cli/flags.h"
#include "launch/cli/session.h"

namespace lockstep::cli {
namespace {

/// What only prints is rank 0's alone, and so works whether or not the other ranks run it too.
bool only_prints(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return false;
  const auto asks_for_help = [](const std::string& word) {
    return word == "--help" || word == "-h";
  };
  for (size_t index = 0; index < arguments.size() && arguments[index] != "--"; ++index) {
    // After a flag it may be that flag's value.
    const bool stands_alone = index == 0 || !arguments[index - 1].starts_with('-');
    if (stands_alone && asks_for_help(arguments[index])) return true;
  }
  return arguments[0] == "plan" || arguments[0] == "--version";
}

int run(std::vector<std::string> arguments) {
  Session session;
  if (!only_prints(arguments)) {
    may_have_place(arguments) ? session.put_off_joining() : session.join();
  } else if (!session.leads()) {
    return 0;
  }
  try {
    run_command_line(session, std::move(arguments));
    return 0;
  } catch (const ReaderGone&) {
    return 0;
  } catch (const std::exception& error) {
    return session.report(error);
  }
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  using namespace lockstep::cli;
  // A closed pipe or a limit on file size then fails the write, which we can report.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    Console(0).log(lockstep::LogLevel::error, error.what());
    return exit_status(error);
  }
}
