#pragma once

#include <lockstep/options.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "core/logger.h"
#include "parallel/transport/device_module.h"
#include "parallel/weights/layers.h"
#include "parallel/world/links.h"
#include "runtime/trials/check.h"

namespace lockstep {

/// The CUDA module if `--device` comes to a GPU, and null for the CPU.
const DeviceModule* choose_module(const EngineOptions& options, const Logger& log);

/// One rank's back end, joined to those of the others.
class Device {
 public:
  /// All ranks construct theirs together, with the same kind of `module`. On GPUs they first
  /// check and choose the implementations for the `rehearsal`. See `CheckRequest` for an empty one.
  Device(const EngineOptions& options, const Links& links, const DeviceModule* module,
         DType weight_type, const Logger& log, const std::optional<trials::Rehearsal>& rehearsal);

  RankContext context() const { return {*backend_, *collectives_, lane_}; }
  /// Joins all the job's GPUs, for what one stage passes to the next. Null if the host passes it.
  DeviceCommunicator* between_stages() const { return between_stages_.get(); }
  const trials::CheckReport& check_report() const { return check_report_; }
  /// What this rank may still take for its cache.
  size_t spare_bytes() const { return backend_->spare_bytes(utilization_); }

  /// Has every rank record `work`, which has just run, for the replays of this size. If any fails
  /// to, all give up replaying, and this returns false.
  bool record(int size, const std::function<void()>& work, const Logger& log);

  /// While the result lives, the watchdog expects progress. Throws if a rank has failed.
  Vitals::Stage busy() const { return {vitals_, activity_}; }

 private:
  Communicator& host_;  ///< Among the stage's ranks.
  Vitals& vitals_;
  Activity activity_;  ///< A GPU's host spins while it waits, so its CPU time proves nothing.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Communicator> device_communicator_;
  Communicator* collectives_;
  double utilization_;
  DeviceCommunicator* nccl_ = nullptr;  ///< Inside `device_communicator_`.
  SumLane* lane_ = nullptr;
  std::chrono::duration<double> time_to_join_;
  trials::CheckReport check_report_;
  std::unique_ptr<DeviceCommunicator> between_stages_;
};

}  // namespace lockstep
