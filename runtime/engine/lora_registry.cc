#include "runtime/engine/lora_registry.h"

#include <utility>

#include "core/fail.h"

namespace lockstep {

LoraRegistry& require_enabled(LoraRegistry* loras) {
  if (!loras) reject_field("enable_lora", "adapters are not enabled; start with --enable-lora");
  return *loras;
}

LoraRegistry::LoraRegistry(PeftReader reader, std::span<const LoraInfo> first, Ranks ranks,
                           Logger log)
    : reader_(std::move(reader)), ranks_(std::move(ranks)), log_(std::move(log)) {
  for (const LoraInfo& info : first) {
    const auto version = std::make_shared<const LoraVersion>(LoraVersion{++last_number_, info});
    on_ranks_[version->number] = version;
    publish(version);
  }
}

LoraInfo LoraRegistry::load(const LoraRequest& lora) {
  ranks_.require_can_wait();
  const std::scoped_lock changing(changing_);
  if (!lora.load_inplace && find(lora.name)) {
    reject_field("lora_name",
                 "an adapter named {} is loaded already; set load_inplace to replace it, or "
                 "choose another name",
                 lora.name);
  }
  const Version version = send(lora);
  publish(version);
  drop_unused();
  return version->info;
}

void LoraRegistry::unload(std::string_view name) {
  ranks_.require_can_wait();
  const std::scoped_lock changing(changing_);
  if (!find(name)) reject_unknown(name);
  {
    const std::scoped_lock lock(mutex_);
    by_name_.erase(by_name_.find(name));
  }
  log_.info("unloaded the adapter {}", name);
  drop_unused();
}

std::vector<LoraInfo> LoraRegistry::list() const {
  const std::scoped_lock lock(mutex_);
  std::vector<LoraInfo> all;
  all.reserve(by_name_.size());
  for (const auto& [name, version] : by_name_) all.push_back(version->info);
  return all;
}

LoraRegistry::Version LoraRegistry::resolve(const LoraRequest& lora) {
  if (Version found = find_fitting(lora)) return found;
  if (lora.path.empty()) {
    Version named = find(lora.name);
    if (!named) reject_unknown(lora.name);
    if (!lora.load_inplace) {
      // Another thread may have loaded it just now.
      if (lora.fingerprint.empty() || lora.fingerprint == named->info.fingerprint) return named;
      throw Error(ErrorCode::unavailable,
                  fmt::format("the adapter {} is no longer version {:.40}; give that one's path, "
                              "or leave out the fingerprint",
                              lora.name, lora.fingerprint),
                  "lora_name");
    }
  }
  ranks_.require_can_wait();
  const std::scoped_lock changing(changing_);
  if (Version found = find_fitting(lora)) return found;
  Version version = send(lora);
  // A request that goes on with an old version does not bring that back for all.
  if (lora.fingerprint.empty() || !find(lora.name)) publish(version);
  drop_unused();
  return version;
}

LoraRegistry::Version LoraRegistry::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

LoraRegistry::Version LoraRegistry::find_fitting(const LoraRequest& lora) const {
  if (lora.load_inplace) return nullptr;
  Version named = find(lora.name);
  if (lora.fingerprint.empty()) {
    const bool differs =
        named && !lora.path.empty() && (named->info.path != lora.path || named->info.id != lora.id);
    return differs ? nullptr : named;
  }
  if (named && named->info.fingerprint == lora.fingerprint) return named;
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, held] : on_ranks_) {
    Version version = held.lock();
    if (version && version->info.name == lora.name && version->info.fingerprint == lora.fingerprint)
      return version;
  }
  return nullptr;
}

void LoraRegistry::reject_unknown(std::string_view name) {
  throw UnknownLoraError(
      fmt::format("no adapter named {:.256} is loaded; check the name, or load it", name),
      "lora_name");
}

LoraRegistry::Version LoraRegistry::send(const LoraRequest& lora) {
  LoraWeights weights = reader_.read(lora);
  if (Version named = find(lora.name); named && named->info.path == lora.path &&
                                       named->info.id == lora.id &&
                                       named->info.fingerprint == weights.info.fingerprint) {
    return named;
  }
  auto version = std::make_shared<const LoraVersion>(LoraVersion{++last_number_, weights.info});
  ranks_.change({.added = version->number, .message = std::move(weights.message)});
  const std::scoped_lock lock(mutex_);
  on_ranks_[version->number] = version;
  return version;
}

void LoraRegistry::publish(const Version& version) {
  const LoraInfo& info = version->info;
  std::unique_lock lock(mutex_);
  if (std::exchange(by_name_[info.name], version) == version) return;
  lock.unlock();
  log_.info("loaded the adapter {}, of rank {}, from {}", info.name, info.rank, info.path);
}

void LoraRegistry::drop_unused() {
  LoraChange change;
  std::unique_lock lock(mutex_);
  for (const auto& [number, version] : on_ranks_) {
    if (version.expired()) change.dropped.push_back(number);
  }
  for (const int32_t number : change.dropped) on_ranks_.erase(number);
  lock.unlock();
  if (!change.dropped.empty()) ranks_.change(std::move(change));
}

}  // namespace lockstep
