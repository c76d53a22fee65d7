#include "runtime/trials/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <locale>
#include <optional>
#include <sstream>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "runtime/trials/supervisor.h"
#include "runtime/trials/verdict_cache.h"

namespace lockstep::trials {
namespace {

constexpr const char* kProgram = "lockstep-trials";
/// For one implementation on one size, in which a library may compile a kernel.
constexpr double kSecondsToRun = 30;
/// The driver may compile the whole module's PTX, and NCCL may connect many GPUs.
constexpr double kSecondsToPrepare = 300;

bool is_wanted() {
  const char* value = std::getenv("LOCKSTEP_GPU_CHECK");
  const std::string_view word = value != nullptr ? value : "";
  if (word.empty() || word == "1" || word == "0") return word != "0";
  reject("LOCKSTEP_GPU_CHECK is \"{}\"; use 0 or 1", word);
}

Supervisor make_supervisor(const KernelModule& module, const GpuOptions& options,
                           const CheckRequest& request) {
  const std::string program = find_companion(kProgram);
  if (program.empty()) fail("{} is not beside {}; install it there", kProgram, cuda_module_path());
  const std::string versions = module.versions();
  // A host such as PyTorch loads these from folders that the program would not look in.
  const auto libraries = loaded_libraries({"libcublasLt.", "libnccl.", "libnvrtc", "libcudnn."});
  const double seconds = request.step_timeout > 0 ? request.step_timeout : kSecondsToRun;
  return {.command = {program, cuda_module_path(), fmt::format("{}", fmt::join(libraries, "\n")),
                      versions, std::to_string(options.device),
                      std::to_string(static_cast<int>(options.weight_type)),
                      options.choices.fixed ? "1" : "0", options.graphs ? "1" : "0"},
          .time_to_run = std::chrono::duration<double>(std::min(seconds, kSecondsToRun)),
          .time_to_prepare = std::chrono::duration<double>(kSecondsToPrepare)};
}

/// All that a finding depends on, but for its problem.
std::string describe_setting(const Supervisor& supervisor, const GpuInfo& gpu) {
  std::string driver;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), driver);
  const std::vector<std::string>& command = supervisor.command;
  return fmt::format(
      "{}, {}, sm_{} x {}; {}; {}; build {} {}; type {}, fixed {}, graphs {}, limit {} s", gpu.name,
      gpu.uuid, gpu.compute_capability, gpu.multiprocessors, driver, command[kVersionsArgument],
      hash_file(command[0]), hash_file(command[kModuleArgument]), command[kTypeArgument],
      command[kFixedArgument], command[kGraphsArgument], supervisor.time_to_run.count());
}

std::vector<Task> gather_tasks(Communicator& host, const std::vector<Task>& own) {
  std::string text;
  for (const Task& task : own) {
    text += fmt::format("{} {:d} {}\n{}\n", task.uses, task.solved, task.findings.size(),
                        to_line(task.problem));
    for (const Finding& finding : task.findings) text += to_line(finding) + "\n";
  }
  std::vector<Task> all;
  for (int rank = 0; const std::string& share : all_gather(host, text)) {
    const std::string where = host.size() > 1 ? fmt::format(" (rank {})", rank++) : "";
    std::istringstream lines(share);
    lines.imbue(std::locale::classic());
    std::string line;
    size_t findings = 0;
    for (Task task; lines >> task.uses >> task.solved >> findings >> std::ws; task = {}) {
      std::getline(lines, line);
      task.problem = parse_problem(line);
      while (task.findings.size() < findings && std::getline(lines, line)) {
        Finding& finding = task.findings.emplace_back(parse_finding(line));
        if (finding.faulty) finding.reason += where;
      }
      all.push_back(task);
    }
  }
  return all;
}

/// One rank's part.
class Check {
 public:
  Check(const KernelModule& module, GpuOptions& options, Communicator& host,
        const CheckRequest& request)
      : module_(module), options_(options), host_(host), request_(request) {}

  CheckReport run() {
    together(host_, [&] {
      find_tasks();
      prepare();
    });
    if (any_rank(!supervisor_)) return conclude();
    std::optional<VerdictCache> shared_cache;
    if (sum_ && cache_)
      shared_cache.emplace(
          fmt::format("{}\nrank {}", fmt::join(all_gather(host_, setting_), "\n"), host_.rank()));
    for (Task& task : tasks_) read(cache_, task);
    if (sum_) read(shared_cache, *sum_);
    const bool sums_anew = any_rank(sum_ && !sum_->solved);
    if (any_rank(!std::ranges::all_of(tasks_, &Task::solved)) || sums_anew)
      options_.log.info("checking and timing the kernels on this GPU, once for these shapes");

    together(host_, [&] {
      const std::vector<Task> before = tasks_;
      obstacle_ = supervisor_->solve(tasks_);
      for (size_t i = 0; i < tasks_.size(); ++i) {
        if (!before[i].solved) write(cache_, tasks_[i]);
      }
    });
    if (sums_anew) {
      *sum_ = {sum_->problem};
      const std::string obstacle = supervisor_->solve_together(*sum_, host_);
      if (obstacle_.empty()) obstacle_ = obstacle;
      write(shared_cache, *sum_);
    }
    return conclude();
  }

 private:
  bool any_rank(bool holds) { return std::ranges::max(all_gather(host_, holds)) != 0; }

  void find_tasks() {
    const BackendTraits traits = module_.traits(options_);
    tasks_ = request_.rehearsal ? survey(request_.rehearsal, traits, host_.rank(), host_.size())
                                : typical_tasks(traits, gpu().multiprocessors, host_.size());
    for (Task& task : tasks_) {
      for (int index = 0; index < kRowClasses; ++index)
        task.problem.candidates[index] = options_.choices.ranking(task.problem.operation, index);
    }
    if (host_.size() == 1) return;
    // The programs have a process for each GPU, which would say nothing about threads.
    if (!request_.ranks_are_threads && !options_.choices.fixed) sum_ = tasks_.back();
    tasks_.pop_back();
  }

  void prepare() {
    try {
      Supervisor supervisor = make_supervisor(module_, options_, request_);
      setting_ = describe_setting(supervisor, gpu());
      supervisor_ = std::move(supervisor);
      if (request_.rehearsal) cache_.emplace(setting_);
    } catch (const Error& error) {
      obstacle_ = error.what();
    }
  }

  GpuInfo gpu() const { return module_.devices()[options_.device]; }

  static void read(const std::optional<VerdictCache>& cache, Task& task) {
    if (cache) cache->read(task);
  }

  void write(const std::optional<VerdictCache>& cache, const Task& task) {
    // A fault with nothing to fall back on stops the start, and the next one should try again.
    const auto is_fatal = [&](const Finding& finding) {
      return finding.faulty && (options_.choices.fixed || finding.which == Implementation::nccl);
    };
    if (std::ranges::any_of(task.findings, is_fatal)) return;
    if (cache && task.solved && !cache->write(task)) is_cached_ = false;
  }

  CheckReport conclude() {
    if (sum_) tasks_.push_back(*sum_);
    const std::vector<Task> all = gather_tasks(host_, tasks_);
    CheckReport report;
    for (const std::string& obstacle : all_gather(host_, obstacle_)) {
      if (report.obstacle.empty()) report.obstacle = obstacle;
    }
    together(host_, [&] { report.outcomes = rank_implementations(all, options_.choices); });
    if (request_.rehearsal) write_log(report);
    return report;
  }

  void write_log(const CheckReport& report) const {
    const Logger& log = options_.log;
    const std::string folder = cache_ ? cache_->folder().string() : "";
    for (const Outcome& outcome : report.outcomes) {
      for (const std::string& fault : outcome.dropped)
        log.warn("{}: {}; to check it again, delete {}", outcome.operation, fault, folder);
      log.info("{}: {}", outcome.operation, outcome.choice);
    }
    if (!report.obstacle.empty())
      log.warn("some kernels serve unchecked, since {}", report.obstacle);
    if (!is_cached_)
      log.warn(
          "every start will check the kernels, since \"{}\" cannot be written; set "
          "LOCKSTEP_CACHE_ROOT to a folder that can",
          folder);
  }

  const KernelModule& module_;
  GpuOptions& options_;
  Communicator& host_;
  const CheckRequest& request_;
  std::vector<Task> tasks_;
  std::optional<Task> sum_;  ///< The one task that the ranks solve together.
  std::optional<Supervisor> supervisor_;
  std::string setting_;
  std::optional<VerdictCache> cache_;
  bool is_cached_ = true;
  std::string obstacle_;
};

}  // namespace

CheckReport check_and_choose(const KernelModule& module, GpuOptions& options, Communicator& host,
                             const CheckRequest& request) {
  bool wanted = true;
  together(host, [&] { wanted = is_wanted(); });
  require_same(host, "LOCKSTEP_GPU_CHECK", wanted ? "1" : "0");
  return wanted ? Check(module, options, host, request).run() : CheckReport();
}

}  // namespace lockstep::trials
