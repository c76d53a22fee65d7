// The engine's methods for LoRA adapters.

#include <exception>
#include <utility>

#include "parallel/transport/agreement.h"
#include "runtime/engine/engine_impl.h"
#include "runtime/engine/lora_registry.h"

namespace lockstep {

void Engine::Impl::start_loras(const EngineOptions& options) {
  const Worker& worker = executor.worker();
  if (!worker.loras()) return;
  const auto change_ranks = [this](LoraChange given) {
    // The call may outlive this wait, if a rank hangs.
    const auto change = std::make_shared<LoraChange>(std::move(given));
    const std::exception_ptr error = between_steps("load_lora", [this, change](auto& core_lock) {
      core->finish_steps(core_lock);
      std::exception_ptr refusal;
      try {
        unlocked(core_lock, [&] {
          executor.call_workers({"change_loras"}, [&](const Worker& own) {
            own.loras()->change(*own.links().control, std::move(*change));
          });
        });
      } catch (const AgreedError&) {
        refusal = std::current_exception();
      }
      executor.check();
      return refusal;
    });
    if (error) std::rethrow_exception(error);
  };
  // A host's sink for progress need not outlive the constructor, so the reader has none.
  loras = std::make_shared<LoraRegistry>(
      PeftReader(worker.spec(), worker.settings().weights.type, worker.settings().max_lora_rank,
                 options, nullptr),
      worker.loras()->first(),
      LoraRegistry::Ranks{[this] { require_no_callback("loading or unloading an adapter"); },
                          change_ranks},
      log);
}

LoraRegistry& Engine::Impl::require_loras() const {
  executor.require_leader();
  return require_enabled(loras.get());
}

LoraInfo Engine::load_lora(const LoraRequest& lora) { return impl_->require_loras().load(lora); }

void Engine::unload_lora(std::string_view name) { impl_->require_loras().unload(name); }

std::vector<LoraInfo> Engine::loras() const {
  impl_->executor.require_leader();
  return impl_->loras ? impl_->loras->list() : std::vector<LoraInfo>();
}

}  // namespace lockstep
