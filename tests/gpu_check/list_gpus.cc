// Says what GPUs there are, as JSON. It runs nothing on them, and so is quick and cannot hang
// there.

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "kernels/cuda/module.h"

int main() {
  using namespace lockstep;
  nlohmann::json report;
  try {
    const KernelModule& module = load_cuda_kernels();
    const std::vector<GpuInfo> gpus = module.devices();
    for (const int index : usable_gpus(module)) {
      report["gpus"].push_back({{"index", index},
                                {"name", gpus[index].name},
                                {"chip", gpus[index].compute_capability},
                                {"bytes", gpus[index].memory_bytes}});
    }
    report["versions"] = module.versions();
  } catch (const std::exception& error) {
    report["error"] = error.what();
  }
  fmt::print("{}\n", report.dump());
}
