#include "runtime/trials/verdict_cache.h"

#include <xxhash.h>

#include <cstdlib>
#include <sstream>
#include <utility>

#include "core/descriptor.h"

namespace lockstep::trials {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostBytes = size_t{1} << 16;

std::string hash_of(std::string_view text) {
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

fs::path find_folder() {
  for (const auto& [name, below] :
       {std::pair("LOCKSTEP_CACHE_ROOT", ""), std::pair("XDG_CACHE_HOME", "lockstep"),
        std::pair("HOME", ".cache/lockstep")}) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return fs::path(value) / below / "gpu-verdicts";
  }
  return {};
}

}  // namespace

VerdictCache::VerdictCache(std::string setting)
    : setting_(std::move(setting)), folder_(find_folder()) {}

std::string VerdictCache::key_of(const Task& task) const {
  return setting_ + "\n" + to_line(task.problem) + "\n";
}

// A file is the hash of its other lines, the key, and a line for each finding.
void VerdictCache::read(Task& task) const {
  if (folder_.empty()) return;
  const std::string key = key_of(task);
  std::string text;
  try {
    Descriptor(folder_ / hash_of(key), O_RDONLY | O_NONBLOCK).read(text, kMostBytes);
  } catch (const Error&) {
    return;
  }
  const std::string body = text.substr(text.find('\n') + 1);
  if (text != hash_of(body) + "\n" + body || !body.starts_with(key)) return;
  std::istringstream lines(body.substr(key.size()));
  for (std::string line; std::getline(lines, line);) task.findings.push_back(parse_finding(line));
  task.solved = true;
}

// In place: a reader that comes in between sees a damaged file, and checks again.
bool VerdictCache::write(const Task& task) const {
  const std::string key = key_of(task);
  std::string body = key;
  for (const Finding& finding : task.findings) body += to_line(finding) + "\n";
  try {
    fs::create_directories(folder_);
    Descriptor(folder_ / hash_of(key), O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK)
        .write(hash_of(body) + "\n" + body);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

std::string hash_file(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  uint64_t hash = 0;
  for (std::string piece; file.read(piece, size_t{1} << 20) > 0; piece.clear())
    hash = XXH3_64bits_withSeed(piece.data(), piece.size(), hash);
  return fmt::format("{:016x}", hash);
}

}  // namespace lockstep::trials
