#include "runtime/trials/ranking.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "core/fail.h"

namespace lockstep::trials {
namespace {

/// Timing varies by about this much, so a smaller gain does not change the usual order.
constexpr double kLeastGain = 0.97;

using Tasks = std::vector<const Task*>;
using Times = std::map<Implementation, double>;

/// For the tasks' uses, of each implementation that took any. Where one declines, another serves.
Times total_times(const Tasks& tasks, const Problem& sound, std::optional<int> only_class) {
  const std::vector<Implementation> contenders = sound.contenders();
  Times excess;
  double least = 0;
  for (const Task* task : tasks) {
    for (int index = only_class.value_or(0); index <= only_class.value_or(kRowClasses - 1);
         ++index) {
      Times times;
      for (const Finding& finding : task->findings) {
        if (finding.seconds[index] > 0 && std::ranges::count(contenders, finding.which) > 0)
          times[finding.which] = finding.seconds[index] * task->uses;
      }
      if (times.empty()) continue;
      // Against the one that would serve without any timing.
      const Ranking& usual = sound.candidates[index];
      const auto first =
          std::ranges::find_if(usual, [&](Implementation which) { return times.contains(which); });
      const double base = first != usual.end() ? times[*first] : times.begin()->second;
      least += base;
      for (const auto& [which, time] : times) excess[which] += time - base;
    }
  }
  for (auto& [which, time] : excess) time += least;
  return excess;
}

Ranking sort_by_time(const Ranking& usual, const Times& times) {
  std::vector<Implementation> left;
  for (const Implementation which : usual) {
    if (times.contains(which)) left.push_back(which);
  }
  Ranking sorted{};
  size_t count = 0;
  while (!left.empty()) {
    auto best = left.begin();
    for (auto other = best + 1; other != left.end(); ++other) {
      if (times.at(*other) < kLeastGain * times.at(*best)) best = other;
    }
    sorted[count++] = *best;
    left.erase(best);
  }
  if (std::ranges::count(usual, Implementation::plain) > 0) sorted[count] = Implementation::plain;
  return sorted;
}

std::string describe(const Ranking& ranking, const Times& times) {
  std::vector<std::string> words;
  for (const Implementation which : ranking) {
    if (which == Implementation::none || (which == Implementation::plain && !words.empty())) break;
    words.emplace_back(name_of(which));
    if (words.size() > 1 && times.contains(which) && times.contains(ranking[0]))
      words.back() += fmt::format(" ({:.2f} x the time)", times.at(which) / times.at(ranking[0]));
  }
  return fmt::format("{}", fmt::join(words, ", then "));
}

/// Says why each sound contender that took no task did not.
std::string describe_unused(const Tasks& tasks, const Problem& sound) {
  const Times times = total_times(tasks, sound, std::nullopt);
  std::string words;
  for (const Implementation which : sound.contenders()) {
    if (times.contains(which)) continue;
    std::string reason;
    for (const Task* task : tasks) {
      const auto own = std::ranges::find(task->findings, which, &Finding::which);
      if (own != task->findings.end() && reason.empty()) reason = own->reason;
    }
    words +=
        fmt::format("; {} is not used{}{}", name_of(which), reason.empty() ? "" : ": ", reason);
  }
  return words;
}

Outcome rank_operation(Operation operation, const Tasks& tasks, Choices& choices) {
  const OperationInfo& info = info_of(operation);
  Outcome outcome{.operation = std::string(info.name)};
  Problem sound;
  for (int index = 0; index < kRowClasses; ++index)
    sound.candidates[index] = choices.ranking(operation, index);
  for (const Task* task : tasks) {
    for (const Finding& finding : task->findings) {
      if (!finding.faulty || std::ranges::count(sound.contenders(), finding.which) == 0) continue;
      outcome.dropped.push_back(
          fmt::format("{} is dropped, since {}", name_of(finding.which), finding.reason));
      sound.drop(finding.which);
    }
  }
  const bool checked = std::ranges::all_of(tasks, &Task::solved);
  constexpr std::array<std::string_view, kRowClasses> kRows = {"up to 16", "up to 256", "more"};
  std::vector<std::string> classes;
  for (int index = 0; index < kRowClasses; ++index) {
    const Times times =
        total_times(tasks, sound, info.by_rows ? std::optional(index) : std::nullopt);
    Ranking& ranking = choices.ranking(operation, index);
    ranking = sound.candidates[index];
    if (checked && !choices.fixed && !times.empty()) ranking = sort_by_time(ranking, times);
    // With nothing timed, what would serve only if the check put it first is no choice.
    const auto plain = std::ranges::find(ranking, Implementation::plain);
    if (plain != ranking.end()) std::fill(plain + 1, ranking.end(), Implementation::none);
    if (ranking[0] == Implementation::none || (operation == Operation::small_all_reduce &&
                                               std::ranges::count(ranking, info.ranking[0]) == 0)) {
      fail("no implementation of the {} that may be used is right on this GPU: {}; {}", info.name,
           fmt::join(outcome.dropped, "; "),
           choices.fixed ? "leave out --deterministic to fall back on another"
                         : "run lockstep doctor on the same ranks");
    }
    classes.push_back(describe(ranking, times));
  }
  if (std::ranges::count(classes, classes[0]) == kRowClasses) {
    classes.resize(1);
  } else {
    for (int index = 0; index < kRowClasses; ++index)
      classes[index] = fmt::format("for {} rows {}", kRows[index], classes[index]);
  }
  outcome.choice = fmt::format("{}{}", fmt::join(classes, "; "),
                               checked ? describe_unused(tasks, sound) : "; not checked");
  return outcome;
}

}  // namespace

std::vector<Outcome> rank_implementations(std::span<const Task> tasks, Choices& choices) {
  std::map<Operation, Tasks> by_operation;
  for (const Task& task : tasks) by_operation[task.problem.operation].push_back(&task);
  std::vector<Outcome> outcomes;
  outcomes.reserve(by_operation.size());
  for (const auto& [operation, own] : by_operation)
    outcomes.push_back(rank_operation(operation, own, choices));
  return outcomes;
}

}  // namespace lockstep::trials
