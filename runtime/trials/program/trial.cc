#include "runtime/trials/program/trial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <stdexcept>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace lockstep::trials {
namespace {

/// Of an element's size plus its neighbours' typical one. That is eight roundings of bfloat16, and
/// leaving out 64 of 16,384 terms moves a sum by twice as much.
constexpr double kTolerance = 1.0 / 32;

double typical_size(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

Rows blank_result(Workbench& bench, const Problem& problem, int rows, int width) {
  // As in the engine, what ranks sum is dense, and other rows are aligned.
  const int stride = round_up(width, problem.unit > 0 ? 1 : 16);
  return {bench.blank(size_of(problem.out_type) * stride * rows), problem.out_type, rows, width,
          stride};
}

std::vector<Values> solve_plainly(GpuBackend& backend, const Problem& problem,
                                  const std::vector<Exercise>& exercises) {
  for (size_t index = 0; index < kOperations.size(); ++index)
    backend.choices().set(static_cast<Operation>(index), {Implementation::plain});
  backend.choices().set(Operation::small_all_reduce, {Implementation::nccl});
  std::vector<Values> answers;
  for (const Exercise& exercise : exercises) {
    Workbench bench(backend);
    const Rows out =
        blank_result(bench, problem, std::min(exercise.rows, exercise.period), exercise.width);
    exercise.run(out);
    if (!std::isfinite(typical_size(answers.emplace_back(bench.get(out)))))
      fail("the plain implementation gives NaN or infinity");
  }
  return answers;
}

}  // namespace

Trial::Trial(const ExerciseSite& site, const Problem& problem, GpuBackend& reference)
    : site_(site), problem_(problem), exercises_(make_exercises(site, problem)) {
  if (&reference == &site.backend) {
    answers_ = solve_plainly(reference, problem, exercises_);
    return;
  }
  Problem usual = problem;
  if (usual.out_type == DType::float64) usual.out_type = reference.traits().partial_type;
  Workbench bench(reference);
  answers_ = solve_plainly(reference, usual,
                           make_exercises({reference, bench, site.multiprocessors}, usual));
}

Finding Trial::run(Implementation which, const std::function<void()>& progress) {
  site_.backend.choices().set(problem_.operation, {which});
  Finding finding{.which = which};
  std::array<int, kRowClasses> timed{};
  for (size_t index = 0; index < exercises_.size() && !finding.faulty; ++index) {
    const Exercise& exercise = exercises_[index];
    if (std::ranges::count(problem_.candidates[exercise.row_class], which) == 0) continue;
    progress();
    try {
      Workbench bench(site_.backend);
      const Rows out = blank_result(bench, problem_, exercise.rows, exercise.width);
      exercise.run(out);
      finding.reason = compare(bench, out, answers_[index]);
      if (finding.reason.empty() && exercise.weight > 0) {
        // A mean, so that declining one of a class's sizes does not pass for speed.
        double& mean = finding.seconds[exercise.row_class];
        mean += (exercise.weight * time(exercise, out) - mean) / ++timed[exercise.row_class];
        // What it leaves for its next run, in scratch memory and counters, must be right too.
        finding.reason = compare(bench, out, answers_[index]);
      }
    } catch (const Declined&) {
      continue;
    } catch (const Error& error) {
      finding.reason = fmt::format("it fails for {} row(s): {}", exercise.rows, error.what());
    }
    finding.faulty = !finding.reason.empty();
  }
  return finding;
}

std::string Trial::compare(Workbench& bench, const Rows& out, const Values& wanted) const {
  const size_t pitch = out.stride * size_of(out.dtype);
  const auto bytes = bench.get(static_cast<const std::byte*>(out.data), out.count * pitch);
  const size_t period = wanted.size() / out.width;
  const double overall = typical_size(wanted);
  Values got(out.width);
  for (size_t row = 0; row < static_cast<size_t>(out.count); ++row) {
    const std::byte* start = &bytes[row * pitch];
    if (row >= period && std::equal(start, start + pitch, start - period * pitch)) continue;
    convert(start, out.dtype, got.data(), DType::float64, got.size());
    const auto want = std::span(wanted).subspan(row % period * out.width, out.width);
    const double typical = std::max(overall, typical_size(want));
    for (size_t i = 0; i < got.size(); ++i) {
      if (std::abs(got[i] - want[i]) <= kTolerance * (std::abs(want[i]) + typical)) continue;
      return fmt::format("it is wrong: element ({}, {}) of {} x {} is {:.4g}, not {:.4g}", row, i,
                         out.count, out.width, got[i], want[i]);
    }
  }
  CheckResult guards;
  bench.check_guards(guards);
  return guards.passed() ? "" : "it is wrong: " + guards.failure;
}

double Trial::time(const Exercise& exercise, const Rows& out) const {
  GpuBackend& backend = site_.backend;
  const auto measure = [&](const std::function<void()>& work) {
    const auto start = backend.make_event();
    const auto end = backend.make_event();
    start->record();
    work();
    end->record();
    end->wait([] {});
    return end->seconds_since(*start);
  };
  constexpr double kEnoughSeconds = 5e-3;
  constexpr int kRepeats = 10;
  const double once = measure([&] { exercise.run(out); });
  // Ranks must make the same calls, whatever their clocks say.
  if (once >= kEnoughSeconds && site_.ranks == nullptr) return once;
  std::function<void()> work = [&] {
    for (int i = 0; i < kRepeats; ++i) exercise.run(out);
  };
  if (exercise.in_graph && backend.replay_size(1, 1) > 0) {
    try {
      backend.record(1, work);
      work = [&] { backend.replay(1, {}); };
    } catch (const Error&) {
      // The engine too would go on without graphs, but would first connect the ranks again.
      if (site_.ranks != nullptr) throw std::runtime_error("an all-reduce cannot be captured");
    }
  }
  return std::min({measure(work), measure(work), measure(work)}) / kRepeats;
}

}  // namespace lockstep::trials
