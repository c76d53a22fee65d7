#include "kernels/check/expert_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"
#include "kernels/check/self_check.h"
#include "kernels/check/stored_checks.h"
#include "kernels/check/workbench.h"
#include "kernels/quantized/format.h"

namespace lockstep {
namespace {

constexpr float kScale = 2.5;
constexpr float kAlpha = 1.702F;
constexpr int kUnit = 128;
constexpr double kSlack = 2e-5;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

/// The indices of the largest `count`, with the lower first among equals.
std::vector<int> best_of(const Values& keys, int count) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int index) { return keys[index]; });
  order.resize(count);
  return order;
}

std::vector<int> choose(const RouteCase& shape, const Values& keys) {
  const int size = shape.experts / shape.groups;
  Values worth;
  for (auto group = keys.begin(); group != keys.end(); group += size) {
    const Values own(group, group + size);
    double sum = 0;
    for (const int best : best_of(own, shape.sigmoid && size > 1 ? 2 : 1)) sum += own[best];
    worth.push_back(sum);
  }
  Values allowed(keys.size(), -HUGE_VAL);
  for (const int group : best_of(worth, shape.kept_groups))
    std::copy_n(&keys[group * size], size, &allowed[group * size]);
  return best_of(allowed, shape.active);
}

/// Appends one token's experts and weights.
void route_exactly(const RouteCase& shape, const double* logits, const Values& bias,
                   const Values& scales, Values& experts, Values& weights) {
  Values scores;
  Values keys;
  for (int i = 0; i < shape.experts; ++i) {
    scores.push_back(shape.sigmoid ? sigmoid(logits[i]) : std::exp(logits[i]));
    keys.push_back(std::isnan(logits[i]) ? 0 : scores[i] + (shape.sigmoid ? bias[i] : 0));
  }
  const std::vector<int> chosen = choose(shape, keys);
  double divisor = 0;
  for (const int expert : chosen) divisor += scores[expert];
  if (!shape.renormalise)
    divisor = shape.sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0);
  for (const int expert : chosen) {
    experts.push_back(expert);
    weights.push_back(scores[expert] / divisor * (shape.scaled ? kScale * scales[expert] : 1));
  }
  if (!shape.shared_gate) return;
  experts.push_back(shape.experts);
  weights.push_back(sigmoid(logits[shape.experts]));
}

/// Numbers of about that size which a type's codes hold exactly, as do the 16-bit types. Each group
/// of a row has both extremes.
Values coded(int64_t seed, int rows, int columns, Quantization type, double size) {
  const bool four = type == Quantization::int4;
  Values values;
  for (int64_t row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int place = column % quantized::kGroup;
      const double share = place < 2 ? place : (noise({seed, row, column}) + 1) / 2;
      values.push_back(size * (four ? std::round(std::lerp(-7, 8, share)) / 8
                                    : std::round(std::lerp(-127, 127, share)) / 128));
    }
  }
  return values;
}

WeightForm form_of(const ExpertsCase& shape, int64_t expert) {
  return expert < std::ssize(shape.forms) ? shape.forms[expert] : WeightForm{shape.quantization};
}

/// One of an expert's projections.
struct ExactMatrix {
  ExactMatrix(const StoredMatrix& matrix, double size)
      : stored(matrix),
        values(matrix.form.is_stored() ? matrix.values()
                                       : coded(matrix.seed, matrix.outputs.count,
                                               matrix.inputs.count, matrix.form.codes, size)) {}

  const double* row(int output) const { return &values[int64_t{output} * stored.inputs.count]; }

  MatrixSource source(DType type, int unit) const {
    if (stored.form.is_stored()) return stored.source(unit);
    const auto read = [this, type](int first, int count, void* to) {
      convert(row(first), DType::float64, to, type, int64_t{count} * stored.inputs.count);
    };
    return {stored.outputs.count, stored.inputs.count, read, stored.form, unit};
  }

  StoredMatrix stored;
  Values values;
};

struct ExactExpert {
  ExactExpert(const ExpertsCase& shape, int64_t index)
      : width(shape.widths[index]),
        outputs((shape.gated ? 2 : 1) * width),
        in({form_of(shape, index), 4 * index + 10, {0, outputs}, {0, shape.size}}, 0.25),
        down({form_of(shape, index), 4 * index + 11, {0, shape.size}, {kUnit, width}}, 0.125),
        in_bias(noise(4 * index + 12, outputs, DType::float32, shape.bias ? 1 : 0)),
        down_bias(noise(4 * index + 13, shape.size, DType::float32, shape.bias ? 1 : 0)) {}

  Values activated(const ExpertsCase& shape, const double* input) const {
    const auto output = [&](int row) {
      return std::inner_product(input, input + shape.size, in.row(row), in_bias[row]);
    };
    Values values;
    for (int column = 0; column < width; ++column) {
      if (!shape.gated) {
        values.push_back(std::pow(std::max(output(column), 0.0), 2));
        continue;
      }
      const int first = column / kGateRun * kGateRun;
      double gate = output(first + column);
      const double up = output(first + column + std::min(kGateRun, width - first));
      if (const double limit = shape.swiglu_limit; limit > 0) {
        gate = std::min(gate, limit);
        values.push_back((std::clamp(up, -limit, limit) + 1) * gate * sigmoid(kAlpha * gate));
      } else {
        values.push_back(up * gate * sigmoid(gate));
      }
    }
    return values;
  }

  ExpertSource source(const ExpertsCase& shape, DType type) const {
    ExpertSource source{in.source(type, 0), down.source(type, kUnit)};
    if (shape.bias) {
      source.in_bias = {in_bias.begin(), in_bias.end()};
      source.down_bias = {down_bias.begin(), down_bias.end()};
    }
    return source;
  }

  int width;
  int outputs;
  ExactMatrix in;
  ExactMatrix down;
  Values in_bias;
  Values down_bias;
};

/// How far each activation may be off by the time that the down projection multiplies it.
Values rounding_of(const Values& activated, Quantization codes, const BackendTraits& traits) {
  const DType type = traits.rounds_matmul_inputs ? traits.weight_type : traits.activation_type;
  Values errors;
  for (const double value : activated) errors.push_back(rounding_error(value, type) + kSlack / 8);
  const bool integers = codes != Quantization::none && codes != Quantization::fp8;
  if (!integers || traits.activation_type != DType::float32) return errors;
  // The CPU rounds them to int8, in groups.
  for (size_t first = 0; first < errors.size(); first += quantized::kGroup) {
    const size_t end = std::min(first + quantized::kGroup, errors.size());
    double largest = 0;
    for (size_t i = first; i < end; ++i) largest = std::max(largest, std::abs(activated[i]));
    for (size_t i = first; i < end; ++i) errors[i] += largest / 254;
  }
  return errors;
}

std::vector<ExpertChoice> make_choices(const ExpertsCase& shape) {
  std::vector<ExpertChoice> choices;
  for (int token = 0; token < shape.tokens; ++token) {
    const Values keys = noise(100 + token, shape.widths.size(), DType::float32);
    for (const int expert : best_of(keys, shape.per_token))
      choices.push_back({token == 1 ? -1 : expert, static_cast<float>(0.6 + keys[expert] / 2)});
  }
  return choices;
}

}  // namespace

CheckResult check_route(Backend& backend, const RouteCase& shape) {
  const int columns = shape.experts + (shape.shared_gate ? 1 : 0);
  const int per_token = shape.active + (shape.shared_gate ? 1 : 0);
  Values logits = noise(1, size_t{1} * shape.tokens * columns, DType::float32);
  for (double& logit : logits) logit = std::round(logit * 12) / 4 + 0.0625;
  if (shape.spoilt >= 0) std::fill_n(&logits[shape.spoilt * columns], columns, kBlank);
  Values bias = noise(2, shape.experts, DType::float32);
  for (double& value : bias) value = std::round(value * 2) / 8;
  const Values scales = noise(3, shape.experts, DType::float32);

  Values experts;
  Values weights;
  std::vector<SequenceSpan> sequences(shape.tokens);
  for (int token = 0; token < shape.tokens - shape.padding; ++token) {
    sequences[token].query_len = 1;
    route_exactly(shape, &logits[token * columns], bias, scales, experts, weights);
  }
  experts.resize(size_t{1} * shape.tokens * per_token, -1);
  weights.resize(experts.size());
  std::vector<uint32_t> counts(shape.experts, 7);

  Workbench bench(backend);
  RouteArgs args{.logits = bench.rows(logits, DType::float32, shape.tokens, columns, 3),
                 .active = shape.active,
                 .sigmoid = shape.sigmoid,
                 .choice_bias = shape.sigmoid ? bench.floats(bias) : nullptr,
                 .groups = shape.groups,
                 .kept_groups = shape.kept_groups,
                 .groups_by_two = shape.sigmoid,
                 .renormalise = shape.renormalise,
                 .scale = shape.scaled ? kScale : 1,
                 .expert_scales = shape.scaled ? bench.floats(scales) : nullptr,
                 .shared_gate = shape.shared_gate,
                 .sequences = shape.padding > 0 ? bench.put(sequences) : nullptr,
                 .choices = bench.put(std::vector<ExpertChoice>(experts.size(), {-2, -2})),
                 .counts = bench.put(counts)};
  args.logits.width = shape.experts;
  backend.experts().route(args);

  CheckResult result{.name = "route"};
  Values chosen;
  for (const ExpertChoice& choice : bench.get(args.choices, experts.size())) {
    chosen.push_back(choice.expert);
    result.values.push_back(choice.weight);
  }
  result.expect_near("experts", chosen, experts, 0);
  result.expect_near("weights", result.values, weights, kSlack);
  for (int expert = 0; expert < shape.experts; ++expert)
    counts[expert] += std::ranges::count(experts, expert);
  result.expect(bench.get(args.counts, counts.size()) == counts, "the counts are wrong");
  bench.check_guards(result);
  return result;
}

CheckResult check_experts(Backend& backend, const ExpertsCase& shape) {
  const BackendTraits& traits = backend.traits();
  const auto count = static_cast<int>(shape.widths.size());
  const int size = shape.size;
  std::vector<ExactExpert> experts;
  experts.reserve(count);
  for (int index = 0; index < count; ++index) experts.emplace_back(shape, index);
  const std::vector<ExpertChoice> choices = make_choices(shape);
  Values in = coded(1, shape.tokens, size, Quantization::int8, 1);
  if (shape.tokens > 1) std::fill_n(&in[size], size, kBlank);

  const Values before = shape.accumulate ? noise(2, in.size(), DType::fp8_e4m3) : Values();
  Values want = shape.accumulate ? before : Values(in.size());
  Values bounds(in.size(), kSlack);
  for (size_t index = 0; index < choices.size(); ++index) {
    const auto [number, weight] = choices[index];
    if (number < 0 || experts[number].width == 0) continue;
    const ExactExpert& expert = experts[number];
    const size_t start = index / shape.per_token * size;
    Values activated = expert.activated(shape, &in[start]);
    for (double& value : activated) value *= weight;
    const Values errors = rounding_of(activated, expert.down.stored.form.codes, traits);
    for (int output = 0; output < size; ++output) {
      double sum = expert.down_bias[output] * weight;
      for (int i = 0; i < expert.width; ++i) {
        sum += expert.down.row(output)[i] * activated[i];
        bounds[start + output] += std::abs(expert.down.row(output)[i]) * errors[i];
      }
      want[start + output] += sum;
      bounds[start + output] += rounding_error(sum, traits.partial_type);
    }
  }
  for (size_t i = 0; i < want.size(); ++i)
    bounds[i] += 2 * rounding_error(want[i], traits.partial_type);

  ExpertsSource source{shape.widths, size, shape.gated, traits.weight_type, kUnit};
  source.open = [&](int index) { return experts[index].source(shape, traits.weight_type); };
  const std::unique_ptr<ExpertWeights> weights = backend.experts().pack(source);
  const auto rows = static_cast<int>(choices.size());
  Workbench bench(backend);
  const ExpertArgs args{
      .in = bench.rows(in, traits.activation_type, shape.tokens, size, 8),
      .weights = weights.get(),
      .choices = bench.put(choices),
      .per_token = shape.per_token,
      .activation = shape.gated ? Activation::silu : Activation::relu_squared,
      .swiglu_limit = shape.swiglu_limit,
      .swiglu_alpha = kAlpha,
      .out = bench.rows(before, traits.partial_type, shape.tokens, size, 8),
      .accumulate = shape.accumulate,
      .order = reinterpret_cast<int32_t*>(bench.blank(sizeof(int32_t) * rows)),
      .activated = bench.rows({}, traits.activation_type, rows, std::ranges::max(shape.widths)),
      .results = bench.rows({}, traits.partial_type, rows, size),
      .tiles = reinterpret_cast<ExpertTile*>(
          bench.blank(sizeof(ExpertTile) * ExpertTile::most(rows, count)))};
  backend.experts().run(args);

  CheckResult result{.name = "experts"};
  result.values = bench.get(args.out);
  result.expect_near("out", result.values, want, bounds);
  bench.check_guards(result);
  return result;
}

void check_expert_kernels(SelfCheck& run) {
  run("routing by softmax", check_route,
      {.tokens = 5, .experts = 40, .active = 4, .shared_gate = true, .padding = 1});
  run("routing in groups", check_route,
      {.tokens = 5,
       .experts = 64,
       .active = 6,
       .sigmoid = true,
       .groups = 8,
       .kept_groups = 3,
       .renormalise = true,
       .scaled = true});
  for (const auto& [name, type] :
       {std::pair("", Quantization::none), std::pair("int8 ", Quantization::int8),
        std::pair("int4 ", Quantization::int4)}) {
    run(fmt::format("{}experts, decode", name), check_experts,
        {.tokens = 3,
         .size = 64,
         .widths = {72, 0, 32},
         .per_token = 2,
         .swiglu_limit = 1,
         .bias = true,
         .quantization = type});
    run(fmt::format("{}experts, prefill", name), check_experts,
        {.tokens = 19, .size = 64, .widths = {32}, .accumulate = true, .quantization = type});
  }
  ExpertsCase mixed{.tokens = 3, .size = 64, .per_token = 8, .bias = true};
  for (const NamedForm& named : kStoredForms) mixed.forms.push_back(named.form);
  mixed.widths.assign(mixed.per_token, 32);
  run("experts in every stored form", check_experts, mixed);
}

}  // namespace lockstep
