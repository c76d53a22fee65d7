#include "runtime/executor/worker_methods.h"

#include <map>

#include "parallel/transport/agreement.h"
#include "runtime/worker/worker.h"

namespace lockstep {

void run_worker_method(Worker& worker, const CallWorkers& call) {
  using Method = void (*)(Worker&, std::string_view arguments);
  const std::map<std::string_view, Method> methods{
      {"measure_limits", [](Worker& self, std::string_view) { self.measure_limits(); }},
  };
  while (worker.runner().in_flight() > 0) worker.runner().wait();
  try {
    methods.at(call.method)(worker, call.arguments);
  } catch (const AgreedError&) {  // NOLINT(bugprone-empty-catch): rank 0 has it too.
  }
}

}  // namespace lockstep
