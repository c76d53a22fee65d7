#include "runtime/worker/device.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/fail.h"
#include "kernels/cpu/cpu_backend.h"
#include "parallel/transport/agreement.h"
#include "parallel/transport/paced_communicator.h"
#include "parallel/world/placement.h"
#include "runtime/worker/device_name.h"
#include "runtime/worker/settings.h"

namespace lockstep {
namespace {

/// Connecting many GPUs takes far longer than a step.
constexpr double kLeastSecondsToJoin = 300;

/// Loading the module costs 150 ms and 200 MB, so `auto` first looks for a driver's device file.
bool may_have_gpu() {
  return std::getenv("LOCKSTEP_CUDA_MODULE") || access("/dev/nvidiactl", F_OK) == 0 ||
         access("/dev/dxg", F_OK) == 0;
}

/// A deterministic back end has only its own kernels, and nothing to fall back on.
Choices fixed_choices() {
  Choices choices;
  for (size_t index = 0; index < kOperations.size(); ++index)
    choices.set(static_cast<Operation>(index), {Implementation::own});
  choices.set(Operation::small_all_reduce, {Implementation::nccl});
  choices.fixed = true;
  return choices;
}

int choose_threads(const EngineOptions& options, const Placement& placement, const Logger& log) {
  const int threads = options.threads > 0 ? options.threads : placement.fair_cores;
  const bool launched = options.job && options.job->size() > 1;
  const bool wants_more = options.threads == 0 || threads > placement.allowed_cores;
  if (launched && placement.idle_cores > 0 && wants_more) {
    log.warn(
        "the launcher has bound each rank to {} core(s), which leaves {} of {}'s cores idle; to "
        "use them, give mpirun --bind-to none, or srun --cpus-per-task",
        placement.allowed_cores, placement.idle_cores, placement.host);
  }
  return threads;
}

/// The best that all ranks can use, since the bits depend on it.
std::string agree_on_instruction_set(Communicator& host, DType weight_type, const Logger& log) {
  std::vector<std::string> usable;
  together(host, [&] { usable = usable_instruction_sets(weight_type); });
  const std::vector<std::string> bests = all_gather(host, usable[0]);
  const std::vector<std::string> lists =
      all_gather(host, fmt::format(" {} ", fmt::join(usable, " ")));
  // Every list is in the same order, and ends with the portable set.
  const std::string& agreed = *std::ranges::find_if(usable, [&](const std::string& name) {
    return std::ranges::all_of(
        lists, [&](const std::string& list) { return list.find(" " + name + " ") != list.npos; });
  });
  const auto held_back = std::ranges::find_if(bests, [&](auto& best) { return best != agreed; });
  if (held_back != bests.end()) {
    log.info(
        "all ranks use {}, the best instruction set that they share; rank {} alone would use {}",
        agreed, held_back - bests.begin(), *held_back);
  }
  return agreed;
}

/// Ranks take the GPUs that `--device` names, or else all that they can use, in turn.
int choose_gpu(const EngineOptions& options, Communicator& host, const DeviceModule& module,
               const Placement& placement) {
  int index = 0;
  std::string uuid;
  together(host, [&] {
    const std::vector<GpuInfo> gpus = module.devices();
    const std::vector<int> named = parse_device(options.device).gpus;
    if (!named.empty() && std::ranges::max(named) >= std::ssize(gpus)) {
      reject("--device is {}, but this process sees {} GPU(s), numbered from 0", options.device,
             gpus.size());
    }
    const std::vector<int> usable = usable_gpus(module);
    index = named.empty() ? usable[placement.seat % usable.size()]
                          : named[placement.local_rank % named.size()];
    uuid = gpus[index].uuid;
  });
  const std::vector<std::string> places = all_gather(host, uuid + " on " + placement.host);
  const std::vector<uint64_t> counts = all_gather(host, usable_gpus(module).size());
  together(host, [&] {
    for (int rank = 0; rank < host.size(); ++rank) {
      const auto first = std::ranges::find(places, places[rank]) - places.begin();
      if (first == rank) continue;
      reject(
          "ranks {} and {} are both on the GPU {}, as rank {} sees {} GPU(s) that it can use; "
          "start one rank for each GPU, or check --device and CUDA_VISIBLE_DEVICES",
          first, rank, places[rank], rank, counts[rank]);
    }
  });
  return index;
}

/// Runs `work`, in which a stage's ranks fail or succeed as one. If any stage fails, all do.
void in_each_stage(const Links& links, const std::function<void()>& work) {
  links.mesh.stages > 1 ? together(*links.control, work) : work();
}

}  // namespace

const DeviceModule* choose_module(const EngineOptions& options, const Logger& log) {
  const DeviceName::Kind kind = parse_device(options.device).kind;
  const bool required = kind == DeviceName::Kind::cuda;
  if (!required && (kind == DeviceName::Kind::cpu || !may_have_gpu())) return nullptr;
  try {
    const DeviceModule& module = load_cuda_module();
    usable_gpus(module);
    return &module;
  } catch (const Error& error) {
    if (required) throw;
    log.warn("running on the CPU, since no GPU can be used: {}", error.what());
    return nullptr;
  }
}

Device::Device(const EngineOptions& options, const Links& links, const DeviceModule* module,
               DType weight_type, const Logger& log,
               const std::optional<trials::Rehearsal>& rehearsal)
    : host_(links.stage()),
      vitals_(*links.vitals),
      activity_(module ? Activity::waiting : Activity::computing),
      collectives_(links.data.get()),
      utilization_(options.gpu_memory_utilization),
      time_to_join_(std::max(options.step_timeout, kLeastSecondsToJoin)) {
  Communicator& host = *links.control;
  const Placement placement = find_placement(host, links.neighbours);
  if (!module) {
    utilization_ /= placement.sharers;
    const std::string instruction_set = agree_on_instruction_set(host, weight_type, log);
    together(host, [&] {
      backend_ = make_cpu_backend({.weight_type = weight_type,
                                   .threads = choose_threads(options, placement, log),
                                   .instruction_set = instruction_set});
    });
    return;
  }
  const bool shares_process = host_.size() > 1 && links.ranks_are_threads;
  if (shares_process && links.mesh.stages > 1) {
    throw AgreedError(
        ErrorCode::invalid_argument,
        "-pp with -tp needs a process for each GPU, since in one process a stage can deadlock "
        "another's NCCL calls; use mpirun or srun, or add --master-addr localhost");
  }
  const int gpu = choose_gpu(options, host, *module, placement);
  if (shares_process && !options.enforce_eager) {
    log.info(
        "decoding without CUDA graphs, in which NCCL can deadlock when one process has several "
        "GPUs; to have them, start a process for each GPU with mpirun, srun or --master-addr "
        "localhost");
  }
  const bool graphs = !options.enforce_eager && !shares_process;
  GpuOptions chosen{.device = gpu,
                    .weight_type = weight_type,
                    .graphs = graphs,
                    .log = log,
                    .deterministic = asks_for_same_bits(options)};
  if (chosen.deterministic) chosen.choices = fixed_choices();
  if (rehearsal) {
    const Vitals::Stage stage(vitals_, Activity::idle);  // The check has time limits of its own.
    in_each_stage(links, [&] {
      check_report_ = trials::check_and_choose(*module, chosen, host_,
                                               {*rehearsal, shares_process, options.step_timeout});
    });
  }
  std::unique_ptr<DeviceCommunicator> nccl;
  together(host, [&] {
    backend_ = module->make_backend(chosen);
    if (host_.size() > 1) nccl = module->make_communicator(*backend_, host_);
  });
  // Threads would share the driver, where one's allocation can wait for another's transfer.
  if (links.mesh.stages > 1 && !links.ranks_are_threads) {
    together(host, [&] { between_stages_ = module->make_communicator(*backend_, host); });
    join(*between_stages_, host, time_to_join_);
  }
  if (!nccl) return;
  in_each_stage(links, [&] { join(*nccl, host_, time_to_join_); });
  nccl_ = nccl.get();
  if (!chosen.choices.fixed) lane_ = nccl_;
  device_communicator_ = std::move(nccl);
  if (shares_process) {
    device_communicator_ = make_paced_communicator(std::move(device_communicator_), host_);
  }
  device_communicator_ = watched(std::move(device_communicator_), vitals_);
  collectives_ = device_communicator_.get();
}

bool Device::record(int size, const std::function<void()>& work, const Logger& log) {
  auto& gpu = static_cast<GpuBackend&>(*backend_);
  try {
    const Vitals::Stage stage = busy();
    together(host_, [&] { gpu.record(size, work); });
    return true;
  } catch (const AgreedError& error) {
    log.warn("decoding without CUDA graphs, since one could not be captured: {}", error.what());
  }
  // NCCL needs a collective to be in a graph on all ranks or none, and does not outlive an error.
  gpu.stop_replaying();
  if (nccl_ != nullptr) join(*nccl_, host_, time_to_join_);
  return false;
}

}  // namespace lockstep
