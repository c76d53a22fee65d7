// Says what GPUs can be used, as JSON, and runs nothing on them. If there is none it says why, and
// the exit status is 77.

#include <cstdio>
#include <nlohmann/json.hpp>

#include "kernels/cuda/module.h"

int main() {
  using namespace lockstep;
  try {
    nlohmann::json report;
    const KernelModule& module = load_cuda_kernels();
    const std::vector<GpuInfo> gpus = module.devices();
    for (const int index : usable_gpus(module)) {
      report["gpus"].push_back({{"index", index},
                                {"name", gpus[index].name},
                                {"chip", gpus[index].compute_capability},
                                {"bytes", gpus[index].memory_bytes}});
    }
    report["versions"] = module.versions();
    std::puts(report.dump().c_str());
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 77;
  }
}
