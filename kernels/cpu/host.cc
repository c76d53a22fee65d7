#include "kernels/cpu/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::cpu {
namespace {

namespace fs = std::filesystem;

/// A tree of control groups.
struct Hierarchy {
  std::string_view marker;  ///< What stands before the group's path in /proc/self/cgroup.
  std::string_view mount;
};

constexpr Hierarchy kUnified = {"::/", "sys/fs/cgroup"};
constexpr Hierarchy kCpuHierarchies[] = {
    kUnified, {":cpu,cpuacct:/", "sys/fs/cgroup/cpu"}, {":cpu:/", "sys/fs/cgroup/cpu"}};

/// The names that one version of control groups uses for memory.
struct GroupFiles {
  Hierarchy hierarchy;
  std::string_view limit;
  std::string_view usage;
  std::string_view active_files;
  std::string_view inactive_files;
};

constexpr GroupFiles kGroupVersions[] = {
    {kUnified, "memory.max", "memory.current", "active_file", "inactive_file"},
    {{":memory:/", "sys/fs/cgroup/memory"},
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     "total_active_file",
     "total_inactive_file"}};

/// The number after the word `key`, or with no key the one that starts the file.
std::optional<size_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's group, and of all those above it.
std::vector<fs::path> groups_in(const Hierarchy& hierarchy, const fs::path& root) {
  std::vector<fs::path> groups = {root / hierarchy.mount};
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    const size_t marker = line.find(hierarchy.marker);
    if (marker == std::string::npos) continue;
    for (const fs::path& name : fs::path(line.substr(marker + hierarchy.marker.size()))) {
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

size_t room_in_group(const fs::path& group, const GroupFiles& files) {
  const std::optional<size_t> limit = read_number(group / files.limit);
  if (!limit) return std::numeric_limits<size_t>::max();
  // Cached files count as used, but give way. A model that was just read is among them.
  const size_t cached = read_number(group / "memory.stat", files.active_files).value_or(0) +
                        read_number(group / "memory.stat", files.inactive_files).value_or(0);
  const size_t usage = read_number(group / files.usage).value_or(0);
  return *limit - std::min(*limit, usage - std::min(usage, cached));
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
    for (const fs::path& group : groups_in(files.hierarchy, root)) {
      room = std::min(room, room_in_group(group, files));
    }
  }
  return room;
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
  for (const Hierarchy& hierarchy : kCpuHierarchies) {
    for (const fs::path& group : groups_in(hierarchy, root)) {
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
