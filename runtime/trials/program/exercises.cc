#include "runtime/trials/program/exercises.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>

#include "core/arithmetic.h"
#include "kernels/decode_kernels.h"
#include "kernels/expert_kernels.h"
#include "parallel/weights/activations.h"
#include "runtime/trials/program/made_up.h"

namespace lockstep::trials {
namespace {

/// For one request, a few, a batch and a prefill, as far as the model has so many rows. A GPU's
/// batch is a multiple of 8, as in a graph.
std::vector<int> row_counts(const ExerciseSite& site, const Problem& problem) {
  const int chip = site.multiprocessors;
  std::vector<int> counts = {1, 13, std::clamp(chip / 8 * 8, 17, 256), std::max(16 * chip, 257)};
  for (int& count : counts) count = std::min(count, problem.most_rows);
  counts.erase(std::ranges::unique(counts).begin(), counts.end());
  return counts;
}

std::vector<Exercise> by_rows(const std::vector<int>& counts, int width,
                              const std::function<void(const Rows&)>& run) {
  std::vector<Exercise> exercises;
  exercises.reserve(counts.size());
  for (const int rows : counts)
    exercises.push_back({row_class(rows), rows, width, kPeriod, rows <= 256, run});
  return exercises;
}

Values small_numbers(int64_t seed, int count) { return noise(seed, count, DType::float32, 0.5); }

std::vector<Exercise> products(const ExerciseSite& site, const Problem& problem) {
  Backend& backend = site.backend;
  const std::vector<int> counts = row_counts(site, problem);
  const MatrixSource shape{.outputs = problem.outputs,
                           .inputs = problem.inputs,
                           .form = problem.form,
                           .unit = problem.unit,
                           .first_input = problem.first_input,
                           .fp8_activations = problem.fp8_activations};
  const MatmulArgs all{
      .in = repeating_rows(site.bench, 1, backend.traits().activation_type, counts.back(),
                           problem.inputs),
      .bias = problem.bias ? site.bench.floats(small_numbers(2, problem.outputs)) : nullptr,
      .unit = problem.unit,
      .softcap = problem.softcap};
  const auto multiplier = [&](bool by_row) {
    const std::shared_ptr<Matrix> matrix =
        backend.pack(made_up_matrix(shape, 1, backend.traits().weight_type, by_row));
    return [&backend, matrix, all](const Rows& out) {
      MatmulArgs args = all;
      args.weight = matrix.get();
      args.in.count = out.count;
      args.out = out;
      backend.matmul(args);
    };
  };
  std::vector<Exercise> exercises = by_rows(counts, problem.outputs, multiplier(false));
  // cuBLASLt has another kernel for scales that rows do not share, and only the weights say which.
  if (problem.fp8_activations && problem.form.group != WeightForm::kWholeRow) {
    Exercise unshared = exercises.back();
    unshared.run = multiplier(true);
    unshared.weight = 0;
    exercises.push_back(std::move(unshared));
  }
  return exercises;
}

std::shared_ptr<ExpertWeights> make_experts(Backend& backend, const Problem& problem) {
  const DType type = backend.traits().weight_type;
  const int outputs = (problem.gated ? 2 : 1) * problem.outputs;
  ExpertsSource source{.widths = std::vector(problem.experts, problem.outputs),
                       .size = problem.inputs,
                       .gated = problem.gated,
                       .type = type,
                       .unit = problem.unit};
  source.open = [&](int index) {
    const auto bias = [&](int count) {
      const Values values = small_numbers(index, problem.bias ? count : 0);
      return std::vector<float>(values.begin(), values.end());
    };
    return ExpertSource{made_up_matrix({outputs, problem.inputs, {}, problem.form}, index, type),
                        made_up_matrix({problem.inputs,
                                        problem.outputs,
                                        {},
                                        problem.down_form,
                                        problem.unit,
                                        problem.first_input},
                                       problem.experts + index, type),
                        bias(outputs), bias(problem.inputs)};
  };
  return backend.experts().pack(source);
}

std::vector<Exercise> experts(const ExerciseSite& site, const Problem& problem) {
  Backend& backend = site.backend;
  Workbench& bench = site.bench;
  const std::vector<int> counts = row_counts(site, problem);
  const int most = counts.back() * problem.per_token;
  std::vector<ExpertChoice> choices(most);
  for (int i = 0; i < most; ++i) {
    const int place = i % (kPeriod * problem.per_token);
    choices[i] = {place % problem.experts, static_cast<float>(0.75 + noise({3, place}) / 4)};
  }
  const auto scratch = [&](DType type, int width) {
    const int stride = round_up(width, 16);
    return Rows{bench.blank(size_of(type) * stride * most), type, 0, width, stride};
  };
  const DType type = backend.traits().activation_type;
  const ExpertArgs all{
      .in = repeating_rows(bench, 1, type, counts.back(), problem.inputs),
      .choices = bench.put(choices),
      .per_token = problem.per_token,
      .activation = problem.activation,
      .swiglu_limit = problem.swiglu_limit,
      .swiglu_alpha = 1.7F,
      .order = bench.put(std::vector<int32_t>(most)),
      .activated = scratch(type, problem.outputs),
      .results = scratch(problem.out_type, problem.out_type == DType::float64 ? 0 : problem.inputs),
      .tiles = bench.put(std::vector<ExpertTile>(ExpertTile::most(most, problem.experts)))};
  return by_rows(counts, problem.inputs,
                 [&backend, weights = make_experts(backend, problem), all](const Rows& out) {
                   ExpertArgs args = all;
                   args.weights = weights.get();
                   args.in.count = out.count;
                   args.activated.count = args.results.count = out.count * args.per_token;
                   args.out = out;
                   backend.experts().run(args);
                 });
}

/// A pool whose blocks are in no order. Like a real one, it has NaN where no sequence has a key.
CacheView fill_pool(const ExerciseSite& site, const Problem& problem,
                    std::vector<SequenceSpan>& spans, std::vector<int32_t>& tables) {
  const CacheShape shape{problem.cache_type, problem.block_size, problem.heads.kv_heads,
                         problem.heads.head_dim};
  for (SequenceSpan& span : spans) {
    span.table_offset = static_cast<int32_t>(tables.size());
    tables.resize(tables.size() + ceil_div(span.key_len, shape.block_size));
  }
  const auto blocks = static_cast<int>(tables.size());
  for (int i = 0; i < blocks; ++i) tables[i] = i % 2 == 0 ? i / 2 : blocks - 1 - i / 2;
  const size_t block_bytes = Backend::block_bytes(shape);
  const size_t element = size_of(shape.dtype);
  std::vector<std::byte> pool = noise_bytes(4, shape.dtype, blocks * block_bytes / element);
  const size_t run_bytes = element * shape.block_size * shape.head_dim;
  for (const SequenceSpan& span : spans) {
    const int last = span.key_len - 1;
    const size_t used = element * (last % shape.block_size + 1) * shape.head_dim;
    std::byte* block = &pool[tables[span.table_offset + last / shape.block_size] * block_bytes];
    for (size_t start = 0; start < block_bytes; start += run_bytes)
      std::memset(block + start + used, 0xff, run_bytes - used);
  }
  CacheView view = site.backend.cache_view(shape, site.bench.put(pool), blocks);
  if (problem.keys_are_values) view.values = view.keys;
  if (element == 1) view.values.scale = 0.5F;
  return view;
}

using Attend = std::function<void(const AttendArgs&)>;

/// For a batch of decodes, whose queries are followed by their keys and values.
Attend rotating(const ExerciseSite& site, const Rotation& wanted, const AttendArgs& attention,
                const std::vector<SequenceSpan>& spans, const std::vector<int32_t>& tables) {
  Workbench& bench = site.bench;
  const int count = attention.batch.count;
  const int block_size = attention.cache.block_size;
  std::vector<int32_t> positions;
  std::vector<int64_t> slots;
  for (const SequenceSpan& span : spans) {
    const int last = positions.emplace_back(span.key_len - 1);
    slots.push_back(int64_t{tables[span.table_offset + last / block_size]} * block_size +
                    last % block_size);
  }
  HeadLayout heads = attention.heads;
  if (!wanted.caches) heads.kv_heads = 0;
  const int width = (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim;
  const auto blank_rows = [&, &query = attention.query] {
    return Rows{bench.blank(size_of(query.dtype) * query.row_stride * count), query.dtype, count,
                width, query.row_stride};
  };
  const auto norm = [&](int64_t seed) {
    return wanted.norms ? bench.floats(noise(seed, width, DType::float32)) : nullptr;
  };
  const DType square_type = mean_square_type(site.backend.traits().partial_type);
  const RotateAndCacheArgs rotation{
      .qkv = blank_rows(),
      .heads = heads,
      .angles = wanted.pairs > 0
                    ? bench.rows(noise(7, size_t{2} * count * wanted.pairs, DType::float32),
                                 DType::float32, count, 2 * wanted.pairs)
                    : Rows(),
      .slots = bench.put(slots),
      .cache = attention.cache,
      .query_norm = norm(8),
      .key_norm = norm(9),
      .epsilon = 1e-6F,
      .mean_squares = wanted.norms_span_heads
                          ? bench.put(Values(size_t{2} * count, 0.375), square_type)
                          : nullptr,
      .value_norm = wanted.value_norm,
      .query_growth = wanted.query_growth,
      .growth_period = 16,
      .positions = bench.put(positions)};
  RotateAndCacheArgs spoiling = rotation;
  spoiling.qkv = blank_rows();
  return [&backend = site.backend, rotation, spoiling](AttendArgs args) {
    // An earlier run has filled the new slots, and may have turned the queries in place.
    backend.rotate_and_cache(spoiling);
    const Rows& qkv = rotation.qkv;
    backend.copy_rows({args.query.data, pitch_of(qkv), nullptr, qkv.data, pitch_of(qkv), qkv.count,
                       pitch_of(qkv)});
    args.query.data = qkv.data;
    dynamic_cast<DecodeKernels&>(backend).rotate_and_attend(rotation, args);
  };
}

struct Lengths {
  int queries = 0;
  int keys = 0;
};

Exercise attention(const ExerciseSite& site, const Problem& problem,
                   const std::vector<Lengths>& sequences) {
  Workbench& bench = site.bench;
  const HeadLayout& heads = problem.heads;
  std::vector<SequenceSpan> spans;
  SequenceBatch batch{.count = static_cast<int>(sequences.size())};
  for (const Lengths& lengths : sequences) {
    const int keys = std::clamp(lengths.keys, 1, problem.most_keys);
    const int queries = std::clamp(lengths.queries, 1, keys);
    spans.push_back({batch.total_queries, queries, keys});
    batch.total_queries += queries;
    batch.max_query_len = std::max(batch.max_query_len, queries);
    batch.max_key_len = std::max(batch.max_key_len, keys);
    batch.decode_count += batch.max_query_len == 1;
  }
  const bool decodes = problem.operation == Operation::decode_attention;
  if (decodes) batch.max_key_len = problem.most_keys;  // As in a graph.
  std::vector<int32_t> tables;
  const CacheView cache = fill_pool(site, problem, spans, tables);
  batch.sequences = bench.put(spans);
  batch.block_tables = bench.put(tables);

  const int width = heads.query_heads * heads.head_dim;
  // In the engine, a row's keys and values follow its queries.
  const int stride = round_up(width + 2 * heads.kv_heads * heads.head_dim, 16);
  const DType type = problem.out_type;
  const auto for_heads = [&](bool wanted, int each, double scale) {
    return wanted ? bench.floats(noise(5, size_t{1} * heads.query_heads * each, type, scale))
                  : nullptr;
  };
  const AttendArgs all{
      .query = {bench.put(noise_bytes(6, type, size_t{1} * batch.total_queries * stride)), type, 0,
                stride, heads.head_dim},
      .cache = cache,
      .heads = heads,
      .batch = batch,
      // Sharp enough that a few keys matter, so that a wrong one shows.
      .score = {.scale = 6 / std::sqrt(static_cast<float>(heads.head_dim)),
                .softcap = problem.softcap,
                .alibi_slopes = for_heads(problem.alibi, 1, 0.01),
                .relative_bias = for_heads(problem.bias_radius > 0, 2 * problem.bias_radius + 1, 1),
                .bias_radius = problem.bias_radius,
                .window_left = problem.window_left,
                .window_right = problem.window_right,
                .sinks = for_heads(problem.sinks, 1, 4)}};
  Attend attend = [&backend = site.backend](const AttendArgs& args) { backend.attend(args); };
  if (problem.rotation.happens) attend = rotating(site, problem.rotation, all, spans, tables);
  return {row_class(batch.total_queries),
          batch.total_queries,
          width,
          batch.total_queries,
          decodes,
          [attend, all](const Rows& out) {
            AttendArgs args = all;
            args.out = {out.data, out.dtype, 0, out.stride, args.heads.head_dim};
            attend(args);
          }};
}

/// A whole prompt beside a later chunk of another, and then a short chunk after a long prefix.
std::vector<Exercise> prefills(const ExerciseSite& site, const Problem& problem) {
  const int length = std::min(12 * site.multiprocessors + 3, problem.most_rows);
  return {attention(site, problem, {{length, length}, {length / 3, length + 5}}),
          attention(site, problem, {{3, 40 * site.multiprocessors + 1}})};
}

/// One long sequence, and then a batch, in whose first sequence the new key counts for much.
std::vector<Exercise> decodes(const ExerciseSite& site, const Problem& problem) {
  const int chip = site.multiprocessors;
  std::vector<Lengths> batch(std::clamp(chip / 2, 1, problem.most_rows));
  for (int i = 0; Lengths& lengths : batch) lengths = {1, 2 + 251 * i++ % (16 * chip)};
  std::vector exercises = {attention(site, problem, {{1, 64 * chip + 9}}),
                           attention(site, problem, batch)};
  if (!problem.rotation.happens) return exercises;
  // In a step with a prefill, the heads have been turned already.
  Problem turned = problem;
  turned.rotation = {};
  exercises.push_back(attention(site, turned, batch));
  return exercises;
}

/// Each rank's rows go to the memory that the implementation sums in, and then to the result.
std::vector<Exercise> sums(const ExerciseSite& site, const Problem& problem) {
  const std::vector<int> counts = row_counts(site, problem);
  const Rows in = repeating_rows(site.bench, site.ranks->rank(), problem.out_type, counts.back(),
                                 problem.inputs);
  const size_t bytes = in.count * pitch_of(in);
  const auto run = [site, in, bytes, usual = site.bench.blank(bytes),
                    window = std::make_shared<Buffer>()](const Rows& out) {
    const auto copy = [&](const Rows& from, const Rows& to) {
      site.backend.copy_rows(
          {from.data, pitch_of(from), nullptr, to.data, pitch_of(to), out.count, pitch_of(in)});
    };
    site.backend.choices().run(Operation::small_all_reduce, 0, [&](Implementation which) {
      const bool symmetric = which == Implementation::nccl_symmetric;
      if (symmetric && !*window) *window = site.ranks->allocate_sums(bytes);
      const Rows sum{symmetric ? window->get() : usual, in.dtype, out.count, in.width, in.stride};
      if (sum.data == nullptr) return false;
      const auto add_up = [&](const Rows& rows) {
        site.ranks->all_reduce(rows.data, rows.count * rows.stride, rows.dtype);
      };
      copy(in, sum);
      if (out.count <= 256) {
        add_up(sum);
      } else {  // As in a prefill.
        for (const int half : {0, 1})
          site.ranks->begin_beside([&] { add_up(rows_in(sum, share_of(sum.count, half, 2))); });
        site.ranks->finish_oldest();
        site.ranks->finish_oldest();
      }
      copy(sum, out);
      return true;
    });
  };
  std::vector<Exercise> exercises = by_rows(counts, problem.inputs, run);
  // For each step that is a prefill, there are about a hundred that decode.
  for (Exercise& exercise : exercises) exercise.weight = exercise.in_graph ? 1 : 0.01;
  return exercises;
}

}  // namespace

std::vector<Exercise> make_exercises(const ExerciseSite& site, const Problem& problem) {
  switch (problem.operation) {
    case Operation::experts:
      return experts(site, problem);
    case Operation::prefill_attention:
      return prefills(site, problem);
    case Operation::decode_attention:
      return decodes(site, problem);
    case Operation::small_all_reduce:
      return sums(site, problem);
    default:
      return products(site, problem);
  }
}

}  // namespace lockstep::trials
