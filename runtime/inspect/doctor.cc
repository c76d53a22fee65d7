#include <fmt/ranges.h>
#include <lockstep/doctor.h>

#include <algorithm>
#include <optional>

#include "core/dtype.h"
#include "core/fail.h"
#include "kernels/check/self_check.h"
#include "parallel/transport/agreement.h"
#include "parallel/world/placement.h"
#include "runtime/executor/job.h"
#include "runtime/executor/local_ranks.h"
#include "runtime/inspect/collective_checks.h"
#include "runtime/worker/device.h"
#include "runtime/worker/device_name.h"
#include "runtime/worker/settings.h"

namespace lockstep {
namespace {

void check_without_model(EngineOptions options) {
  options.model = "none";
  check_options(options);
}

/// One rank's part. All ranks make the same calls, and come to the same checks.
class Examination {
 public:
  Examination(const EngineOptions& options, const Links& links)
      : options_(options), links_(links), host_(*links.control) {}

  /// A failure that the others do not know of is passed on, so that none waits for this rank.
  Diagnosis run() && {
    try {
      const Vitals::Stage stage(*links_.vitals, Activity::computing);
      examine_all();
    } catch (const AgreedError&) {
      throw;
    } catch (const std::exception& error) {
      fail("{}", links_.abort(error));
    }
    return std::move(diagnosis_);
  }

 private:
  void examine_all() {
    together(host_, [&] { check_without_model(options_); });
    require_same(host_, "version of Lockstep", LOCKSTEP_VERSION);
    require_same(host_, "device", options_.device.substr(0, options_.device.find(':')));
    note("lockstep", LOCKSTEP_VERSION);
    note("ranks", fmt::format("{}, as {}", host_.size(),
                              links_.ranks_are_threads ? "threads" : "processes"));
    const DeviceModule* module = options_.device == "cpu" ? nullptr : find_gpus();
    if (!needs_gpu()) {
      examine(nullptr, {DType::float32, DType::bfloat16, DType::float16});
    }
    if (module != nullptr) examine(module, {DType::bfloat16, DType::float16});
    // A machine often has several copies of these.
    for (const std::string& path : loaded_libraries(
             {"liblockstep", "libmpi.", "libcuda.", "libcublasLt.", "libcudnn.", "libnccl."}))
      note("library", path);
  }

  bool needs_gpu() const { return parse_device(options_.device).kind == DeviceName::Kind::cuda; }

  void note(std::string name, std::string value) {
    diagnosis_.facts.push_back({std::move(name), std::move(value)});
  }

  const DeviceModule* find_gpus() {
    const DeviceModule* module = nullptr;
    std::vector<GpuInfo> gpus;
    try {
      together(host_, [&] {
        module = &load_cuda_module();
        gpus = module->devices();
        usable_gpus(*module);
      });
      note("cuda", module->versions());
    } catch (const AgreedError& error) {
      if (needs_gpu()) throw;
      note("cuda", fmt::format("not checked: {}", error.what()));
      module = nullptr;
    }
    for (size_t i = 0; i < gpus.size(); ++i) {
      note(fmt::format("gpu {}", i),
           fmt::format("{}, sm_{}, {:.1f} GiB, {}", gpus[i].name, gpus[i].compute_capability,
                       static_cast<double>(gpus[i].memory_bytes) / (1 << 30), gpus[i].uuid));
    }
    return module;
  }

  void examine(const DeviceModule* module, std::initializer_list<DType> weight_types) {
    const char* name = module != nullptr ? "cuda" : "cpu";
    for (const DType type : weight_types) {
      const bool first = type == *weight_types.begin();
      std::optional<Device> device;
      try {
        device.emplace(options_, links_, module, type,
                       Logger(first && host_.rank() == 0 ? options_.log : nullptr),
                       first ? std::optional(trials::Rehearsal()) : std::nullopt);
      } catch (const AgreedError& error) {
        diagnosis_.checks.push_back({name, "set-up", error.what()});
        return;
      }
      const RankContext rank = device->context();
      const Vitals::Stage stage = device->busy();
      if (first) note_ranks(rank.backend);
      note_choices(device->check_report());
      // These come first, since they are quick, and a broken link ends the examination.
      if (host_.size() > 1) record(name, type, collectives_or_abort(rank));
      // After a kernel has faulted, a GPU runs nothing more.
      if (!record(name, type, check_kernels(rank.backend)) && module != nullptr) return;
    }
  }

  std::vector<CheckResult> collectives_or_abort(RankContext rank) {
    try {
      return check_collectives(rank);
    } catch (const std::exception& error) {
      const std::string reason = links_.abort(error);
      rank.ranks.abort(reason);
      fail("{}", reason);
    }
  }

  void note_ranks(const Backend& backend) {
    const std::string own = backend.traits().description + " on " + find_placement(host_).host;
    int rank = 0;
    for (const std::string& text : all_gather(host_, own))
      note(fmt::format("rank {}", rank++), text);
  }

  void note_choices(const trials::CheckReport& report) {
    if (report.outcomes.empty()) return;
    diagnosis_.checks.push_back({"cuda", "check at start-up", report.obstacle});
    for (const trials::Outcome& outcome : report.outcomes) {
      note(outcome.operation, outcome.choice);
      diagnosis_.checks.push_back({"cuda", "implementations of " + outcome.operation,
                                   fmt::format("{}", fmt::join(outcome.dropped, "; "))});
    }
  }

  /// Returns whether all passed on every rank.
  bool record(const char* device, DType type, const std::vector<CheckResult>& results) {
    bool passed = true;
    for (const CheckResult& result : results) {
      std::string& failure = check_named(device, result.name).failure;
      const std::vector<std::string> failures = all_gather(host_, result.failure);
      const auto first = std::ranges::find_if_not(failures, &std::string::empty);
      if (first == failures.end()) continue;
      passed = false;
      if (!failure.empty()) continue;
      failure = fmt::format("rank {}, {}: {}", first - failures.begin(), name_of(type), *first);
    }
    return passed;
  }

  Diagnosis::Check& check_named(const char* device, const std::string& name) {
    for (Diagnosis::Check& check : diagnosis_.checks) {
      if (check.device == device && check.name == name) return check;
    }
    return diagnosis_.checks.emplace_back(Diagnosis::Check{.device = device, .name = name});
  }

  const EngineOptions& options_;
  const Links& links_;
  Communicator& host_;
  Diagnosis diagnosis_;
};

}  // namespace

Diagnosis diagnose(const EngineOptions& options) {
  if (options.pipeline_parallel_size > 1) {
    // It checks all of the job's ranks together, whatever their stages.
    EngineOptions flat = options;
    flat.pipeline_parallel_size = 0;
    const int least = processes_of(options.job.get()) == nullptr ? 1 : 0;
    flat.tensor_parallel_size = static_cast<int>(std::min<int64_t>(
        int64_t{options.pipeline_parallel_size} * std::max(options.tensor_parallel_size, least),
        INT32_MAX));
    return diagnose(flat);
  }
  // Processes check theirs once they are joined, so that one's mistake does not strand the others.
  if (processes_of(options.job.get()) == nullptr) check_without_model(options);
  const auto examine = [options](const Links& links) { return Examination(options, links).run(); };
  const LocalRanks ranks(options, examine);
  return examine(ranks.own());
}

}  // namespace lockstep
