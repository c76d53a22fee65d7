// The module's host code, on a machine where something is amiss.

#include <thread>

#include "kernels/check/layer_checks.h"
#include "kernels/check/workbench.h"
#include "kernels/cuda/device_scope.h"
#include "parallel/transport/agreement.h"
#include "parallel/transport/device_module.h"
#include "parallel/transport/shared_memory.h"
#include "tests/cuda_emulator/self_test/support.h"

namespace lockstep::cuda {
namespace {

const DeviceModule& emulated() { return load_cuda_module(LOCKSTEP_EMULATED_MODULE); }

/// What the emulator reports while `work` runs on a new thread, which has no context.
std::string report_of(const std::function<void()>& work) {
  testing::internal::CaptureStderr();
  std::thread(work).join();
  return testing::internal::GetCapturedStderr();
}

TEST(Contexts, OperatorsMakeNoneOnAnotherGpu) {
  const ScopedVariable taken("LOCKSTEP_EMULATOR_TAKEN", "0");
  std::unique_ptr<OperatorDevice> device;
  EXPECT_EQ(report_of([&] { device = emulated().make_operator_device(7); }), "");
  EXPECT_EQ(report_of([&] { device->scratch(64); }), "");
  EXPECT_EQ(report_of([&] { device->take_fault(); }), "");
  EXPECT_EQ(report_of([&] { device.reset(); }), "");
}

TEST(Contexts, ABackEndsPartsMayGoOnAnyThread) {
  const ScopedVariable taken("LOCKSTEP_EMULATOR_TAKEN", "0");
  auto backend = emulated().make_backend({.device = 7});
  auto event = backend->make_event();
  Buffer buffer = backend->allocate(1, Memory::staging);
  EXPECT_EQ(report_of([&] { event.reset(); }), "");
  EXPECT_EQ(report_of([&] { buffer.reset(); }), "");
  EXPECT_EQ(report_of([&] { backend.reset(); }), "");
}

TEST(Contexts, AThreadGetsItsOwnBack) {
  cudaSetDevice(6);
  {
    const DeviceScope scope(7);
    int inner = 0;
    cudaGetDevice(&inner);
    EXPECT_EQ(inner, 7);
  }
  int outer = 0;
  cudaGetDevice(&outer);
  EXPECT_EQ(outer, 6);
  cudaSetDevice(0);
}

TEST(BadIndices, FailALaterCallOfAHostThatNeverAsks) {
  const auto backend = emulated().make_backend({.device = 7});
  const auto device = emulated().make_operator_device(7);
  device->set_stream(backend->stream());
  Workbench bench(*backend);
  const auto slots = [&](int32_t slot) {
    return CheckIndicesArgs{.indices = {bench.put(std::vector{slot}), false, 1, 0, "slot_mapping"},
                            .rows = 1,
                            .limits = {{32, "key_cache"}},
                            .out = bench.put(std::vector<int64_t>(1))};
  };
  const CheckIndicesArgs good = slots(31);
  const CheckIndicesArgs bad = slots(32);
  device->check_indices(bad);
  EXPECT_EQ(bench.get(bad.out, 1)[0], -1);
  // A capture cannot wait, and must not be spoiled.
  backend->record(1, [&] { device->check_indices(good); });
  expect_report([&] { device->check_indices(good); },
                {"an earlier call gave no result", "row 0 of its slot_mapping has 32"});
  device->check_indices(good);
  EXPECT_EQ(bench.get(good.out, 1)[0], 31);
  EXPECT_EQ(device->take_fault().name, nullptr);
}

TEST(OldGpus, OperatorsRefuseThemByName) {
  const ScopedVariable arch("LOCKSTEP_EMULATOR_ARCH", "70");
  expect_report([] { emulated().make_operator_device(7); }, {"GPU 7", "is sm_70", "sm_80"});
}

TEST(Products, WithoutAnAlgorithmAreRightAndWarnOnce) {
  const ScopedVariable none("LOCKSTEP_EMULATOR_NO_ALGORITHM", "1");
  const std::vector<MatmulCase> cases = {
      {.rows = 1, .inputs = 1, .outputs = 1},
      {.rows = 19, .inputs = 77, .outputs = 35, .bias = true, .gap = 3},
      {.rows = 8, .inputs = 200, .outputs = 16, .unit = 64, .accumulate = true},
      {.rows = 3, .inputs = 33, .outputs = 9, .bias = true, .float32_out = true, .softcap = 3}};
  for (const DType type : {DType::float16, DType::bfloat16}) {
    int warnings = 0;
    const Logger log([&](LogLevel, std::string_view) { ++warnings; });
    const auto backend = emulated().make_backend({.device = 7, .weight_type = type, .log = log});
    for (const MatmulCase& shape : cases) EXPECT_EQ(check_matmul(*backend, shape).failure, "");
    EXPECT_EQ(warnings, 1);
  }
}

TEST(Joining, EndsOnEveryRankIfOneNeverArrives) {
  const ScopedVariable absent("LOCKSTEP_EMULATOR_NCCL_ABSENT", "1");
  const ScopedVariable silent("LOCKSTEP_EMULATOR_NCCL_SILENT", "1");
  const auto hosts = make_thread_communicators(2);
  const auto attempt = [&](int rank) {
    const auto backend = emulated().make_backend({.device = 6 + rank});
    const auto devices = emulated().make_communicator(*backend, *hosts[rank]);
    try {
      join(*devices, *hosts[rank], std::chrono::milliseconds(50));
      ADD_FAILURE() << "rank " << rank << " joined";
    } catch (const AgreedError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("NCCL has not connected the GPUs in"));
    }
  };
  const std::jthread second(attempt, 1);
  attempt(0);
}

}  // namespace
}  // namespace lockstep::cuda
