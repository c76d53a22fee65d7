#pragma once

// What the operating system says about this machine.

#include <cstddef>
#include <filesystem>
#include <string>

namespace lockstep::cpu {

/// The bytes that this process can still take: the least that the machine and each of the control
/// groups above it have left. `root` is where /proc and /sys are.
size_t available_memory(const std::filesystem::path& root = "/");
/// The bytes that it can still map, touched or not, under `ulimit -v`, `ulimit -d` and a kernel
/// that does not overcommit.
size_t mappable_memory(const std::filesystem::path& root = "/");

// Cores are physical ones, since a second hardware thread adds nothing to kernels that already fill
// the vector units.

int physical_core_count();
/// For each core of the machine, a '1' if the calling thread may run on it, and else a '0'.
std::string allowed_cores(const std::filesystem::path& root = "/");
/// The default number of threads, for one who has `cores` to itself, and shares with `sharers - 1`
/// others the CPU time that the control groups allow.
int threads_for(double cores, int sharers, const std::filesystem::path& root = "/");
/// That number for one who shares nothing.
int default_threads(const std::filesystem::path& root = "/");

/// The sizes of one core's level 2 cache and of the last level, or modest guesses.
size_t core_cache_bytes();
size_t shared_cache_bytes();

}  // namespace lockstep::cpu
