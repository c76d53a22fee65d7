// Checks and times the implementations of GPU operations, for an engine that is starting. A trap
// or a hang spoils a process's context, so this is a program of its own. See `TrialArgument`.

#include <dlfcn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <optional>
#include <sstream>
#include <thread>
#include <utility>

#include "core/fail.h"
#include "runtime/trials/absent_ranks.h"
#include "runtime/trials/program/trial.h"

namespace lockstep::trials {
namespace {

using Arguments = std::vector<std::string>;

/// On a line of its own, whatever a library has left unfinished.
void say(std::string_view what, std::string_view more = {}) {
  fmt::print("\n{}{}\n", what, more);
  std::fflush(stdout);
}

const DeviceModule& load_as_the_engine_did(const Arguments& arguments) {
  std::istringstream libraries(arguments[kLibrariesArgument]);
  for (std::string path; std::getline(libraries, path);) dlopen(path.c_str(), RTLD_LAZY);
  const DeviceModule& module = load_cuda_module(arguments[kModuleArgument]);
  if (module.versions() != arguments[kVersionsArgument])
    fail("it finds {}, but the engine has {}", module.versions(), arguments[kVersionsArgument]);
  return module;
}

void connect(DeviceCommunicator& ranks, const std::string& hexadecimal) {
  std::string address;
  if (ranks.rank() == 0) {
    std::string digits;
    address = ranks.make_address();
    for (const char byte : address) digits += fmt::format("{:02x}", static_cast<uint8_t>(byte));
    say(says::kAddress, digits);
  }
  for (size_t at = 0; at < hexadecimal.size(); at += 2)
    address += static_cast<char>(std::stoi(hexadecimal.substr(at, 2), nullptr, 16));
  ranks.begin_joining(address);
  while (!ranks.has_joined()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

[[noreturn]] void run(const Arguments& arguments) {
  const DeviceModule& module = load_as_the_engine_did(arguments);
  std::string warning;
  GpuOptions options{.device = std::stoi(arguments[kDeviceArgument]),
                     .weight_type = static_cast<DType>(std::stoi(arguments[kTypeArgument])),
                     .graphs = arguments[kGraphsArgument] == "1",
                     .log = Logger([&](LogLevel, std::string_view text) { warning = text; })};
  const bool fixed = arguments[kFixedArgument] == "1";
  const auto reference = fixed ? module.make_backend(options) : nullptr;
  options.deterministic = options.choices.fixed = fixed;
  const auto backend = module.make_backend(options);
  AbsentRanks host(std::stoi(arguments[kRankArgument]), std::stoi(arguments[kRanksArgument]));
  const auto ranks = host.size() > 1 ? module.make_communicator(*backend, host) : nullptr;
  if (ranks) connect(*ranks, arguments[kAddressArgument]);
  const int multiprocessors = module.devices()[options.device].multiprocessors;

  for (size_t index = kFirstProblemArgument; index < arguments.size(); ++index) {
    say(says::kPreparing);
    const Problem problem = parse_problem(arguments[index]);
    Workbench bench(*backend);
    std::optional<Trial> trial;
    for (const Implementation which : problem.contenders()) {
      if (!trial)
        trial.emplace(ExerciseSite{*backend, bench, multiprocessors, ranks.get()}, problem,
                      fixed ? *reference : *backend);
      Finding finding =
          trial->run(which, [&] { say(says::kTrying, std::to_string(static_cast<int>(which))); });
      if (!finding.faulty) finding.reason = std::exchange(warning, {});
      say(says::kFound, to_line(finding));
      if (finding.faulty) _exit(0);
    }
    say(says::kSolved);
  }
  // A peer may still be reading this rank's memory.
  if (ranks) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  _exit(0);
}

}  // namespace
}  // namespace lockstep::trials

int main(int argc, char** argv) try {
  if (argc < lockstep::trials::kFirstProblemArgument) {
    std::fputs("Lockstep runs this program itself. To check a GPU, run lockstep doctor.\n", stderr);
    return 2;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  lockstep::trials::run({argv, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "\n%s\n", error.what());
  _exit(1);
}
