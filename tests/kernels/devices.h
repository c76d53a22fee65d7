#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/check/check_result.h"

namespace lockstep {

/// Sets an environment variable for a while.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// Runs a test on one device: an instruction set of the CPU, "emulated" or "gpu". It is skipped,
/// with the reason, where the machine has no such device.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  bool on_cpu() const { return GetParam() != "emulated" && GetParam() != "gpu"; }
  std::unique_ptr<Backend> make_backend(DType weight_type, int threads = 2) const;
  /// While it lives, the public operators choose this device, as they would for a user.
  std::unique_ptr<ScopedVariable> choose_device() const;

  /// Runs a check on a back end of each weight type.
  template <typename Case>
  void expect_passes(CheckResult (*check)(Backend&, const Case&),
                     const std::type_identity_t<std::vector<Case>>& cases) {
    for (const auto& backend : backends) {
      for (size_t i = 0; i < cases.size(); ++i) {
        report(check(*backend, cases[i]), *backend, i);
      }
    }
  }

  /// One for each weight type that the device takes.
  std::vector<std::unique_ptr<Backend>> backends;
  bool deterministic = false;  ///< For a GPU. A fixture may set it before `SetUp`.

 private:
  static void report(const CheckResult& result, const Backend& backend, size_t index);
};

inline auto instruction_sets() {
  return testing::Values("amxbf16", "amx", "avx512bf16", "avx512", "avx2", "portable");
}
inline auto all_devices() {
  return testing::Values("amxbf16", "amx", "avx512bf16", "avx512", "avx2", "portable", "emulated",
                         "gpu");
}
inline std::string device_name(const testing::TestParamInfo<std::string>& info) {
  return info.param;
}

}  // namespace lockstep
