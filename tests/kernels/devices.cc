#include "tests/kernels/devices.h"

#include <lockstep/error.h>

#include <cstdlib>
#include <filesystem>

#include "core/dtype.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/module.h"

namespace lockstep {
namespace {

std::filesystem::path emulated_module() {
  const auto tests = std::filesystem::canonical("/proc/self/exe").parent_path();
  return tests.parent_path() / "lib" / "liblockstep_cuda_emulated.so";
}

/// Why the device cannot be used here, or nothing.
std::string why_missing(const std::string& device) {
  if (device == "emulated") {
    if (std::filesystem::exists(emulated_module())) return {};
    return "the emulated CUDA module is not built; it needs the CUDA toolkit's headers";
  }
  try {
    if (device == "gpu") {
      load_cuda_kernels().devices();
    } else if (device != "portable") {
      make_cpu_backend({.instruction_set = device});
    }
    return {};
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

ScopedVariable::ScopedVariable(const char* name, const std::string& value) : name_(name) {
  if (const char* before = std::getenv(name)) before_ = before;
  setenv(name, value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() {
  before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_);
}

void DeviceTest::SetUp() {
  if (const std::string reason = why_missing(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
  if (on_cpu()) backends.push_back(make_backend(DType::float32));
  backends.push_back(make_backend(DType::float16));
  backends.push_back(make_backend(DType::bfloat16));
}

std::unique_ptr<Backend> DeviceTest::make_backend(DType weight_type, int threads) const {
  if (on_cpu()) return make_cpu_backend({weight_type, threads, GetParam()});
  const KernelModule& module =
      GetParam() == "gpu" ? load_cuda_kernels() : load_cuda_kernels(emulated_module());
  return module.make_backend({.weight_type = weight_type, .deterministic = deterministic});
}

std::unique_ptr<ScopedVariable> DeviceTest::choose_device() const {
  if (on_cpu()) return std::make_unique<ScopedVariable>("LOCKSTEP_CPU_ISA", GetParam());
  if (GetParam() == "gpu") return nullptr;
  return std::make_unique<ScopedVariable>("LOCKSTEP_CUDA_MODULE", emulated_module());
}

void DeviceTest::report(const CheckResult& result, const Backend& backend, size_t index) {
  EXPECT_TRUE(result.passed()) << result.name << ", case " << index << ", "
                               << name_of(backend.traits().weight_type) << ": " << result.failure;
}

}  // namespace lockstep
