#include "runtime/executor/worker_methods.h"

#include <map>

#include "parallel/transport/agreement.h"
#include "runtime/worker/cache_transfer.h"
#include "runtime/worker/lora_store.h"
#include "runtime/worker/worker.h"

namespace lockstep {

void call_worker_method(Worker& worker, const CallWorkers& call) {
  using Method = void (*)(Worker&, std::string_view arguments);
  const std::map<std::string_view, Method> methods{
      {"change_loras",
       [](Worker& self, std::string_view) { self.loras()->change(*self.links().control, {}); }},
      {"export_cache",
       [](Worker& self, std::string_view arguments) {
         transfer_cache(self, CacheTransfer::Way::out, CacheTransfer::unpack(arguments), nullptr);
       }},
      {"import_cache",
       [](Worker& self, std::string_view arguments) {
         transfer_cache(self, CacheTransfer::Way::in, CacheTransfer::unpack(arguments), nullptr);
       }},
      {"measure_limits", [](Worker& self, std::string_view) { self.measure_limits(); }},
      {"stage_folder", [](Worker& self, std::string_view folder) { self.stage_folder(folder); }},
      {"stage_tensors", [](Worker& self, std::string_view) { self.stage_tensors(nullptr); }},
      {"commit_update", [](Worker& self, std::string_view) { self.commit_update(); }},
      {"require_intact_weights",
       [](Worker& self, std::string_view) { self.require_intact_weights(); }},
      {"sleep", [](Worker& self, std::string_view weights) { self.sleep(weights == "keep"); }},
      {"wake_up",
       [](Worker& self, std::string_view tags) {
         self.wake_up({tags.find("weights") != tags.npos, tags.find("kv_cache") != tags.npos});
       }},
  };
  methods.at(call.method)(worker, call.arguments);
}

void run_worker_method(Worker& worker, const CallWorkers& call) {
  while (worker.steps_in_flight() > 0) worker.runner().wait();
  try {
    call_worker_method(worker, call);
  } catch (const AgreedError&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too.
  }
}

}  // namespace lockstep
