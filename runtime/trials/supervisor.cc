#include "runtime/trials/supervisor.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "core/fail.h"
#include "parallel/transport/agreement.h"
#include "runtime/trials/child.h"

namespace lockstep::trials {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kPoll(20);

/// One run of the program.
class Attempt {
 public:
  /// It is asked only about the contenders that have no finding yet.
  Attempt(const Supervisor& supervisor, std::deque<Task*> tasks, int rank = 0, int ranks = 1,
          const std::string& address = {})
      : supervisor_(supervisor), tasks_(std::move(tasks)) {
    std::vector<std::string> command = supervisor.command;
    command.insert(command.end(), {std::to_string(rank), std::to_string(ranks), address});
    for (const Task* task : tasks_) {
      Problem problem = task->problem;
      for (const Finding& finding : task->findings) problem.drop(finding.which);
      command.push_back(to_line(problem));
    }
    try {
      child_.emplace(command);
    } catch (const Error& error) {
      obstacle_ = error.what();
    }
  }

  bool running() const { return child_.has_value(); }
  const std::string& address() const { return address_; }
  const std::optional<Finding>& fault() const { return fault_; }
  /// Why it stopped early, if no implementation is to blame.
  const std::string& obstacle() const { return obstacle_; }
  /// The one that it stopped in, or null.
  Task* task() const { return tasks_.empty() ? nullptr : tasks_.front(); }

  /// Takes in what it has said, and waits only briefly.
  void listen() {
    while (const auto line = child_ ? child_->read_line(kPoll) : std::nullopt) hear(*line);
    if (!child_) return;
    const bool trying = trying_ != Implementation::none;
    const auto limit = trying ? supervisor_.time_to_run : supervisor_.time_to_prepare;
    if (!child_->ended() && Clock::now() - heard_ < limit) return;
    const bool hangs = !child_->ended();
    const int signal = child_->stop();
    child_.reset();
    if (fault_ || tasks_.empty()) return;
    std::string reason = last_words_.empty() ? "it ends without a word" : last_words_;
    if (signal != 0) reason = fmt::format("it ends with signal {} ({})", signal, strsignal(signal));
    if (hangs) reason = fmt::format("it hangs for over {} s", limit.count());
    // Other signals come from outside, and say nothing about the implementation.
    constexpr std::array kCrashes = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
    if (trying && (hangs || std::ranges::count(kCrashes, signal) > 0)) {
      fault_ = {.which = trying_, .faulty = true, .reason = reason};
    } else {
      obstacle_ = fmt::format("{} stopped at the {}: {}", supervisor_.command.front(),
                              info_of(task()->problem.operation).name, reason);
    }
  }

 private:
  void hear(const std::string& line) {
    using namespace says;
    if (!line.starts_with('@') || tasks_.empty()) {
      if (!line.empty()) last_words_ = line;
      return;
    }
    heard_ = Clock::now();
    trying_ = Implementation::none;
    if (line.starts_with(kAddress)) address_ = line.substr(kAddress.size());
    if (line.starts_with(kTrying))
      trying_ = static_cast<Implementation>(std::stoi(line.substr(kTrying.size())));
    if (line.starts_with(kFound)) {
      Finding finding = parse_finding(line.substr(kFound.size()));
      (finding.faulty ? fault_.emplace() : task()->findings.emplace_back()) = std::move(finding);
    }
    if (line != kSolved) return;
    task()->solved = true;
    tasks_.pop_front();
  }

  const Supervisor& supervisor_;
  std::deque<Task*> tasks_;
  std::optional<Child> child_;
  Clock::time_point heard_ = Clock::now();
  Implementation trying_ = Implementation::none;
  std::string last_words_;
  std::string address_;
  std::optional<Finding> fault_;
  std::string obstacle_;
};

/// One fault is enough, and a hang would cost its time again for each shape.
void condemn(const Finding& fault, Task& task) {
  const auto tried = std::ranges::find(task.findings, fault.which, &Finding::which);
  (tried != task.findings.end() ? *tried : task.findings.emplace_back()) = fault;
}

}  // namespace

std::string Supervisor::solve(std::span<Task> tasks) const {
  std::deque<Task*> left;
  for (Task& task : tasks) {
    if (!task.solved) left.push_back(&task);
  }
  std::string obstacle;
  while (!left.empty()) {
    Attempt attempt(*this, left);
    while (attempt.running()) attempt.listen();
    const size_t asked = left.size();
    std::erase_if(left, [](const Task* task) { return task->solved; });
    if (left.empty()) break;
    const Operation operation = attempt.task()->problem.operation;
    const auto is_alike = [&](const Task* task) { return task->problem.operation == operation; };
    if (attempt.fault()) {
      for (Task* task : left) {
        if (is_alike(task)) condemn(*attempt.fault(), *task);
      }
      continue;
    }
    // The other operations get their turn, unless nothing works.
    const bool hopeless = !obstacle.empty() && left.size() == asked;
    if (obstacle.empty()) obstacle = attempt.obstacle();
    if (hopeless) break;
    std::erase_if(left, is_alike);
  }
  return obstacle;
}

std::string Supervisor::solve_together(Task& task, Communicator& host) const {
  std::optional<Attempt> attempt;
  std::string address;
  if (host.rank() == 0) {
    attempt.emplace(*this, std::deque{&task}, 0, host.size());
    while (attempt->running() && attempt->address().empty()) attempt->listen();
    address = attempt->address();
  }
  broadcast_text(host, address);
  if (address.empty()) return attempt ? attempt->obstacle() : "";
  if (!attempt) attempt.emplace(*this, std::deque{&task}, host.rank(), host.size(), address);

  // Once one program has failed, the others would only wait for it.
  enum State : uint64_t { kDone, kRunning, kFailed };
  State worst = kRunning;
  while (worst == kRunning) {
    attempt->listen();
    if (!attempt->running()) std::this_thread::sleep_for(kPoll);
    const State own = attempt->running() ? kRunning : task.solved ? kDone : kFailed;
    worst = static_cast<State>(std::ranges::max(all_gather(host, own)));
  }
  const std::vector<std::string> faults =
      all_gather(host, attempt->fault() ? to_line(*attempt->fault()) : "");
  const auto first = std::ranges::find_if_not(faults, &std::string::empty);
  if (first != faults.end()) condemn(parse_finding(*first), task);
  task.solved = worst == kDone || first != faults.end();
  return task.solved ? "" : attempt->obstacle();
}

}  // namespace lockstep::trials
