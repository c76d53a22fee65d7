#include "kernels/cpu/host.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::cpu {
namespace {

namespace fs = std::filesystem;

constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

/// The names that one version of control groups uses for memory.
struct GroupFiles {
  std::string_view controller;  ///< Empty in version 2, whose one tree has them all.
  std::string_view limit;
  std::string_view usage;
  std::string_view active_files;
  std::string_view inactive_files;
};

constexpr GroupFiles kGroupVersions[] = {
    {"", "memory.max", "memory.current", "active_file", "inactive_file"},
    {"memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file",
     "total_inactive_file"}};

/// The number after the word `key`, or with no key the one that starts the file.
std::optional<size_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// Whether a list such as "cpuacct,cpu" has a controller.
bool lists(const std::string& controllers, std::string_view controller) {
  return ("," + controllers + ",").find("," + std::string(controller) + ",") != std::string::npos;
}

/// Version 1 mounts each tree under the names of its controllers, in any order.
fs::path mount_of(std::string_view controller, const fs::path& root) {
  fs::path top = root / "sys/fs/cgroup";
  if (controller.empty()) return top;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(top, absent)) {
    if (lists(entry.path().filename(), controller)) return entry.path();
  }
  return top / controller;
}

/// The folders of this process's group, and of all those above it.
std::vector<fs::path> groups_in(std::string_view controller, const fs::path& root) {
  std::vector<fs::path> groups = {mount_of(controller, root)};
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    if (!lists(controllers, controller)) continue;
    for (const fs::path& name : fs::path(path).relative_path()) {
      groups.push_back(groups.back() / name);
    }
  }
  return groups;
}

/// How many cores' worth of time the group allows.
double quota_of_group(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : std::numeric_limits<double>::infinity();
}

/// A physical core goes by the number of its first hardware thread.
int core_of(int cpu, const fs::path& root) {
  std::ifstream siblings(root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu)) /
                         "topology/thread_siblings_list");
  int first = 0;
  return siblings >> first ? std::clamp(first, 0, cpu) : cpu;
}

size_t left_of(size_t limit, size_t used) { return limit - std::min(limit, used); }

size_t room_in_group(const fs::path& group, const GroupFiles& files) {
  const size_t limit = std::min({
      read_number(group / files.limit).value_or(kUnlimited),
      // Past this, version 2 slows a process almost to a halt.
      read_number(group / "memory.high").value_or(kUnlimited),
      // Version 1's limit from the groups above, which a container cannot see.
      read_number(group / "memory.stat", "hierarchical_memory_limit").value_or(kUnlimited),
  });
  // Cached files count as used, but give way. A model that was just read is among them.
  const size_t cached = read_number(group / "memory.stat", files.active_files).value_or(0) +
                        read_number(group / "memory.stat", files.inactive_files).value_or(0);
  const size_t usage = read_number(group / files.usage).value_or(0);
  return left_of(limit, left_of(usage, cached));
}

size_t system_value(int name, size_t fallback) {
  const long value = sysconf(name);
  return value > 0 ? static_cast<size_t>(value) : fallback;
}

}  // namespace

size_t available_memory(const fs::path& root) {
  const std::optional<size_t> kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  size_t room = kibibytes ? *kibibytes * 1024
                          : system_value(_SC_AVPHYS_PAGES, 0) * system_value(_SC_PAGESIZE, 0);
  for (const GroupFiles& files : kGroupVersions) {
    for (const fs::path& group : groups_in(files.controller, root)) {
      room = std::min(room, room_in_group(group, files));
    }
  }
  return room;
}

size_t mappable_memory(const fs::path& root) {
  const auto bytes = [&](const char* file, std::string_view key) {
    return read_number(root / file, key).value_or(0) * 1024;
  };
  size_t room = kUnlimited;
  for (const auto& [resource, key] : {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    room = std::min(room, left_of(limit.rlim_cur, bytes("proc/self/status", key)));
  }
  constexpr size_t kNeverOvercommit = 2;
  if (read_number(root / "proc/sys/vm/overcommit_memory") != kNeverOvercommit) return room;
  return std::min(
      room, left_of(bytes("proc/meminfo", "CommitLimit:"), bytes("proc/meminfo", "Committed_AS:")));
}

int physical_core_count() {
  const auto cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  int cores = 0;
  for (int cpu = 0; cpu < cpus; ++cpu) cores += core_of(cpu, "/") == cpu;
  return cores;
}

std::string allowed_cores(const fs::path& root) {
  cpu_set_t set;
  CPU_ZERO(&set);
  if (sched_getaffinity(0, sizeof(set), &set) != 0) CPU_SET(0, &set);
  std::string cores(CPU_SETSIZE, '0');
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cores[core_of(cpu, root)] = '1';
  }
  return cores;
}

int threads_for(double cores, int sharers, const fs::path& root) {
  for (const std::string_view controller : {"", "cpu"}) {
    for (const fs::path& group : groups_in(controller, root)) {
      cores = std::min(cores, quota_of_group(group) / sharers);
    }
  }
  return std::max(1, static_cast<int>(cores + 1e-6));
}

int default_threads(const fs::path& root) {
  return threads_for(static_cast<double>(std::ranges::count(allowed_cores(root), '1')), 1, root);
}

size_t core_cache_bytes() { return system_value(_SC_LEVEL2_CACHE_SIZE, size_t{512} << 10); }
size_t shared_cache_bytes() { return system_value(_SC_LEVEL3_CACHE_SIZE, size_t{32} << 20); }

}  // namespace lockstep::cpu
