#include "runtime/trials/survey.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "core/descriptor.h"
#include "kernels/expert_kernels.h"
#include "kernels/latent_kernels.h"
#include "kernels/state_kernels.h"
#include "runtime/trials/absent_ranks.h"

namespace lockstep::trials {
namespace {

/// More would only take longer to make up.
constexpr int kMostExpertsTried = 16;

struct Shape final : Matrix, ExpertWeights {
  Problem problem;
};

Problem product_of(const MatrixSource& source) {
  const bool plain = source.form.codes == Quantization::none;
  return {.operation = plain ? Operation::product : Operation::quantized_product,
          .inputs = source.inputs,
          .outputs = source.outputs,
          .unit = source.unit,
          .first_input = source.first_input,
          .form = source.form,
          .fp8_activations = source.fp8_activations};
}

Rotation rotation_of(const RotateAndCacheArgs& args) {
  return {.happens = true,
          .pairs = args.angles.width / 2,
          .caches = args.heads.kv_heads > 0,
          .norms = args.query_norm != nullptr,
          .norms_span_heads = args.mean_squares != nullptr,
          .value_norm = args.value_norm,
          .query_growth = args.query_growth};
}

class FinishedEvent final : public Event {
  void record() override {}
  void wait(const std::function<void()>& /*poll*/) override {}
  double seconds_since(const Event& /*earlier*/) const override { return 0; }
};

/// A back end that only takes notes.
class Surveyor final : public Backend, ExpertKernels, StateKernels, LatentKernels {
 public:
  explicit Surveyor(BackendTraits traits, bool opens_all = false)
      : traits_(std::move(traits)), opens_all_(opens_all) {}

  void note(Problem problem, int rows) {
    if (rows == 0) return;
    const auto [place, is_new] = places_.try_emplace(to_line(problem), tasks_.size());
    Task& task = is_new ? tasks_.emplace_back(Task{problem, 0}) : tasks_[place->second];
    task.problem.most_rows = std::max(task.problem.most_rows, rows);
    ++task.uses;
  }
  std::vector<Task>& tasks() { return tasks_; }

  const BackendTraits& traits() const override { return traits_; }

  // Device memory is addresses alone.
  Buffer allocate(size_t bytes, Memory kind) override {
    if (bytes == 0) return {};
    void* data = mmap(nullptr, bytes, kind == Memory::staging ? PROT_READ | PROT_WRITE : PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) fail("cannot reserve {} bytes of addresses: {}", bytes, errno_text());
    return {static_cast<std::byte*>(data), [bytes](std::byte* start) { munmap(start, bytes); }};
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<FinishedEvent>(); }

  std::unique_ptr<Matrix> pack(const MatrixSource& source) override {
    auto shape = std::make_unique<Shape>();
    shape->problem = product_of(source);
    return shape;
  }

  void matmul(const MatmulArgs& args) override {
    if (args.in.width == 0 || args.out.width == 0) return;
    Problem problem = static_cast<const Shape&>(*args.weight).problem;
    problem.bias = args.bias != nullptr;
    problem.out_type = args.out.dtype;
    problem.softcap = args.softcap;
    note(problem, args.out.count);
  }

  // The widest expert stands for all.
  std::unique_ptr<ExpertWeights> pack(const ExpertsSource& source) override {
    auto shape = std::make_unique<Shape>();
    for (int expert = 0; opens_all_ && expert < std::ssize(source.widths); ++expert) {
      if (source.widths[expert] > 0) source.open(expert);
    }
    const auto widest = std::ranges::max_element(source.widths);
    if (*widest == 0) return shape;
    const ExpertSource expert = source.open(static_cast<int>(widest - source.widths.begin()));
    shape->problem = {.operation = Operation::experts,
                      .inputs = source.size,
                      .outputs = *widest,
                      .unit = source.unit,
                      .first_input = expert.down.first_input,
                      .form = expert.in.form,
                      .bias = !expert.in_bias.empty(),
                      .experts = static_cast<int>(source.widths.size()),
                      .gated = source.gated,
                      .down_form = expert.down.form};
    return shape;
  }

  void run(const ExpertArgs& args) override {
    Problem problem = static_cast<const Shape&>(*args.weights).problem;
    if (problem.outputs == 0) return;
    problem.experts = std::min(problem.experts, std::max(kMostExpertsTried, args.per_token));
    problem.per_token = args.per_token;
    problem.activation = args.activation;
    problem.swiglu_limit = args.swiglu_limit;
    problem.out_type = args.out.dtype;
    note(problem, args.in.count);
  }

  // A decode step does this in the launch of the attention that follows.
  void rotate_and_cache(const RotateAndCacheArgs& args) override {
    if (args.heads.query_heads > 0) rotation_ = rotation_of(args);
  }

  void attend(const AttendArgs& args) override {
    const Rotation rotation = std::exchange(rotation_, {});
    if (args.heads.query_heads == 0) return;
    const ScoreOptions& score = args.score;
    Problem problem{.operation = Operation::prefill_attention,
                    .out_type = args.out.dtype,
                    .softcap = score.softcap,
                    .heads = args.heads,
                    .cache_type = args.cache.dtype,
                    .keys_are_values = args.cache.keys.data == args.cache.values.data,
                    .window_left = score.window_left,
                    .window_right = score.window_right,
                    .bias_radius = score.relative_bias != nullptr ? score.bias_radius : 0,
                    .alibi = score.alibi_slopes != nullptr,
                    .sinks = score.sinks != nullptr};
    problem.heads.first_head %= problem.heads.group;
    note(problem, args.batch.total_queries);
    problem.operation = Operation::decode_attention;
    problem.rotation = rotation;
    note(problem, args.batch.total_queries);
  }

  ExpertKernels& experts() override { return *this; }
  StateKernels& states() override { return *this; }
  LatentKernels& latents() override { return *this; }

  // The rest has one implementation, which `lockstep doctor` checks.
  void upload(const void*, void*, size_t) override {}
  void download(const void*, void*, size_t) override {}
  size_t spare_bytes(double) override { return 0; }
  DeviceLimits measure_limits(const std::function<void()>&) override { return {}; }
  void embed(const EmbedArgs&) override {}
  void add_norm(const AddNormArgs&) override {}
  void activate(const ActivateArgs&) override {}
  void rotary_angles(const RotaryAnglesArgs&) override {}
  void mean_squares(const MeanSquaresArgs&) override {}
  void copy_rows(const CopyRowsArgs&) override {}
  void copy_blocks(const CopyBlocksArgs&) override {}
  void sample(const SampleArgs&) override {}
  void route(const RouteArgs&) override {}
  void convolve(const ConvolveArgs&) override {}
  void scan(const ScanArgs&) override {}
  void gate_heads(const GateHeadsArgs&) override {}
  void norm_heads(const NormHeadsArgs&) override {}
  void prepare_heads(const PrepareHeadsArgs&) override {}
  void multiply_heads(const MultiplyHeadsArgs&) override {}
  void choose_keys(const ChooseKeysArgs&) override {}

 private:
  BackendTraits traits_;
  bool opens_all_;
  std::vector<Task> tasks_;
  std::map<std::string, size_t> places_;
  Rotation rotation_;
};

Problem sum_of(int rows, int width, DType type) {
  return {.operation = Operation::small_all_reduce,
          .most_rows = rows,
          .inputs = width,
          .out_type = type};
}

}  // namespace

std::vector<Task> survey(const Rehearsal& rehearsal, const BackendTraits& traits, int rank,
                         int ranks) {
  Surveyor surveyor(traits);
  AbsentRanks others(rank, ranks);
  const StepBounds bounds = rehearsal({surveyor, others});
  std::vector<Task> tasks = std::move(surveyor.tasks());
  for (Task& task : tasks) {
    if (task.problem.heads.query_heads == 0) continue;
    task.problem.block_size = bounds.block_size;
    task.problem.most_keys = bounds.max_model_len;
  }
  if (ranks > 1)
    tasks.push_back({sum_of(bounds.max_tokens, bounds.hidden_size, traits.partial_type)});
  return tasks;
}

void load_in_vain(const std::function<void(RankContext)>& load, const BackendTraits& traits,
                  int rank, int ranks) {
  Surveyor surveyor(traits, /*opens_all=*/true);
  AbsentRanks others(rank, ranks);
  load({surveyor, others});
}

std::vector<Task> typical_tasks(const BackendTraits& traits, int multiprocessors, int ranks) {
  const int scale = static_cast<int>(std::bit_floor(static_cast<unsigned>(multiprocessors)));
  const int width = std::clamp(scale * scale / 4, 64, 4096);
  const int rows = traits.default_batched_tokens;
  const DType type = traits.activation_type;
  std::vector<Task> tasks;
  const auto add = [&](Problem problem) {
    problem.most_rows = rows;
    problem.out_type = problem.unit > 0 ? traits.partial_type : type;
    tasks.push_back({problem});
  };
  constexpr int kBlock = 128;
  for (const WeightForm& form :
       {WeightForm(), WeightForm{Quantization::int4, ScaleType::float16, kBlock, true},
        WeightForm{Quantization::fp8, ScaleType::float32, WeightForm::kWholeRow},
        WeightForm{Quantization::fp8, ScaleType::float32, kBlock}}) {
    add(product_of({.outputs = width,
                    .inputs = std::max(width, kBlock),
                    .form = form,
                    .fp8_activations = form.codes == Quantization::fp8}));
  }
  add({.operation = Operation::experts,
       .inputs = width,
       .outputs = width / 4,
       .unit = width,
       .experts = 4,
       .per_token = 2,
       .gated = true});
  const int kv_heads = std::max(width / 512, 1);
  const int group = width >= 512 ? 4 : 2;
  Problem attention{.operation = Operation::prefill_attention,
                    .heads = {group * kv_heads, kv_heads, group, 0, width / (group * kv_heads)},
                    .cache_type = type,
                    .block_size = 16,
                    .most_keys = 8192,
                    .window_left = -1};
  add(attention);
  attention.operation = Operation::decode_attention;
  attention.rotation = {.happens = true, .pairs = attention.heads.head_dim / 2, .caches = true};
  add(attention);
  if (ranks > 1) tasks.push_back({sum_of(rows, width, traits.partial_type)});
  return tasks;
}

}  // namespace lockstep::trials
