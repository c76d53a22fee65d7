#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/lora/peft_adapter.h"
#include "runtime/scheduling/task.h"
#include "runtime/worker/lora_store.h"

namespace lockstep {

/// Rank 0's names for the adapters that the ranks hold. A version that has lost its name lives on
/// while a task has it, and leaves the ranks with the next change. Any thread may call it.
class LoraRegistry {
 public:
  using Version = std::shared_ptr<const LoraVersion>;

  struct Ranks {
    std::function<void()> require_can_wait;  ///< Throws on a thread that cannot wait for `change`.
    std::function<void(LoraChange)> change;
  };

  /// The ranks have `first` already, under the numbers from 1.
  LoraRegistry(PeftReader reader, std::span<const LoraInfo> first, Ranks ranks, Logger log);

  /// As the methods of `Engine`.
  LoraInfo load(const LoraRequest& lora);
  void unload(std::string_view name);
  std::vector<LoraInfo> list() const;
  /// The version that a request means, which is loaded if it must be.
  Version resolve(const LoraRequest& lora);

 private:
  Version find(std::string_view name) const;
  /// Null unless the ranks have what the request asks for.
  Version find_fitting(const LoraRequest& lora) const;
  [[noreturn]] static void reject_unknown(std::string_view name);

  // These need `changing_`.
  /// Gives the ranks a version, unless it is the one that has its name now.
  Version send(const LoraRequest& lora);
  void publish(const Version& version);
  void drop_unused();

  const PeftReader reader_;
  const Ranks ranks_;
  const Logger log_;
  // The two locks are taken in this order.
  std::mutex changing_;
  int32_t last_number_ = 0;
  mutable std::mutex mutex_;
  std::map<std::string, Version, std::less<>> by_name_;
  std::map<int32_t, std::weak_ptr<const LoraVersion>> on_ranks_;
};

/// Throws for null, which stands for an engine without adapters.
LoraRegistry& require_enabled(LoraRegistry* loras);

}  // namespace lockstep
