#include "parallel/world/processes.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/fail.h"

namespace lockstep {
namespace {

// SLURM_NTASKS would not do: a batch script has it too, and is not one of the tasks.
constexpr std::initializer_list<const char*> kSizeVariables = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                                               "SLURM_STEP_NUM_TASKS"};

/// The number that the first of these variables to be set starts with, and at least `least`.
int announced(std::initializer_list<const char*> names, int least) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) {
      return std::max(least, static_cast<int>(std::strtol(value, nullptr, 10)));
    }
  }
  return least;
}

bool stands_alone() {
  const char* setting = std::getenv("LOCKSTEP_STANDALONE");
  const std::string_view value = setting ? setting : "";
  if (value.empty() || value == "0") return false;
  if (value != "1") reject("LOCKSTEP_STANDALONE is \"{}\"; use 1 or 0", value);
  return true;
}

bool under_mpirun() { return announced({"OMPI_COMM_WORLD_SIZE"}, 0) > 0; }

/// The rest of the first of a file's entries that starts with `key`.
std::optional<std::string> find_entry(const std::filesystem::path& path, char separator,
                                      std::string_view key) {
  std::ifstream file(path);
  for (std::string entry; std::getline(file, entry, separator);) {
    if (entry.starts_with(key)) return entry.substr(key.size());
  }
  return std::nullopt;
}

/// Whether stdout is that of the launcher's own child, the oldest ancestor that has its variable.
/// A script in between may have made a pipe of its own.
bool has_stdout_of_task(const std::string& variable) {
  const std::filesystem::path self = "/proc/self";
  std::filesystem::path task = self;
  while (const auto number = find_entry(task / "status", '\n', "PPid:\t")) {
    const std::filesystem::path parent = "/proc/" + *number;
    if (!find_entry(parent / "environ", '\0', variable + "=")) break;
    task = parent;
  }
  std::error_code hidden;
  const std::filesystem::path own = std::filesystem::read_symlink(self / "fd/1", hidden);
  return own == std::filesystem::read_symlink(task / "fd/1", hidden) || hidden;
}

}  // namespace

int launched_process_count() {
  if (stands_alone()) return 1;
  return announced(kSizeVariables, 1);
}

int launched_rank() {
  if (launched_process_count() == 1) return 0;
  return announced({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}, 0);
}

bool launcher_relays_output() {
  // What `srun --pty` relays, it shows on a terminal.
  if (std::getenv("SLURM_PTY_PORT") && !under_mpirun() && launched_process_count() == 1)
    return false;
  const auto variable =
      std::ranges::find_if(kSizeVariables, [](auto name) { return std::getenv(name); });
  return variable != kSizeVariables.end() && has_stdout_of_task(*variable);
}

bool launched_without_pmi() {
  if (under_mpirun() || launched_process_count() == 1) return false;
  // A task's child inherits the variables, but seldom the socket.
  if (std::getenv("PMI_FD")) return fcntl(announced({"PMI_FD"}, 0), F_GETFD) < 0;
  for (char* const* variable = environ; *variable != nullptr; ++variable) {
    if (std::string_view(*variable).starts_with("PMI")) return false;
  }
  return true;
}

Neighbours launched_neighbours() {
  // Slurm's is a list, such as "4(x2),3", of which the first node's count is near enough.
  return {
      .count = announced(
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE"}, 1),
      .index = announced({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}, 0)};
}

}  // namespace lockstep
