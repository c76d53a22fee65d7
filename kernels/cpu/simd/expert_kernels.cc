// Choices are sorted by expert, so each expert's weights are read once. One dispatch does the first
// projections of all experts, and one more the down projections. A task is an ordinary matmul, on
// one thread, of some of an expert's outputs.

#include "kernels/expert_kernels.h"

#include <deque>
#include <mutex>
#include <utility>

#include "kernels/cpu/simd/expert_routing.h"
#include "kernels/cpu/simd/finish.h"
#include "kernels/cpu/simd/grid.h"
#include "kernels/cpu/simd/packed_matrix.h"
#include "kernels/quantized/format.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// Matrices are cut between runs of this many outputs, which keeps a gate with its up projection.
constexpr int kOutputRun = 2 * kGateRun;
/// These two bound a thread's scratch memory.
constexpr int kMostTileRows = 264;
constexpr int kMostOutputs = 8 * kOutputRun;
/// Experts are cut until each thread has this many tasks, so that all finish together.
constexpr int kTasksPerThread = 8;
/// Rows of scratch memory lie this much further apart, and so in different cache sets.
constexpr int kRowGap = 16;
static_assert(kOutputRun % kPanelWidth == 0 && kOutputRun % quantized::kPanel == 0);

struct Projection {
  std::unique_ptr<Matrix> matrix;
  const quantized::Weights* quantized = nullptr;  ///< The same, if it is that.
  int outputs = 0;
  std::vector<float> bias;

  /// Multiplies by the rows of some outputs.
  void multiply(Context& context, Range kept, MatmulArgs args) const {
    if (quantized == nullptr) {
      PackedMatrix view;
      view.view(static_cast<const PackedMatrix&>(*matrix), kept);
      args.weight = &view;
      return matmul(context, args);
    }
    const quantized::Weights view(*quantized, kept);
    args.weight = &view;
    matmul(context, args);
  }
};

struct Expert {
  int width = 0;
  Projection in;
  Projection down;
};

struct PackedExperts final : ExpertWeights {
  std::vector<Expert> experts;
  bool gated = false;
  int unit = 0;
};

/// Two tasks may add to the same sums of a token. Sums on the grid are exact in any order.
struct alignas(kCacheLine) SumLock {
  std::mutex mutex;
};
using SumLocks = std::array<SumLock, 256>;

Rows part_of(const Rows& rows, Range kept, Range columns) {
  return {row_of<float>(rows, kept.first) + columns.first, rows.dtype, kept.count, columns.count,
          rows.stride};
}

/// One thread's work on one tile.
class TileWorker {
 public:
  TileWorker(Context& context, const ExpertArgs& args, const ExpertTile& tile, std::byte* scratch)
      : context_(context),
        args_(args),
        weights_(static_cast<const PackedExperts&>(*args.weights)),
        expert_(weights_.experts[tile.expert]),
        rows_{tile.first, tile.count},
        scratch_(scratch) {}

  static size_t scratch_bytes(const ExpertArgs& args) {
    const size_t row = sizeof(double) * (kMostOutputs + kRowGap) +
                       sizeof(float) * (round_up(args.in.width, kRowGap) + kRowGap);
    return row * std::min(args.in.count, kMostTileRows);
  }

  void expand(int part, int parts) const {
    Rows in;
    for_each_piece(expert_.in.outputs, part, parts, [&](Range outputs) {
      if (in.count == 0) in = gather();
      const Rows out{scratch_, DType::float32, rows_.count, outputs.count, outputs.count + kRowGap};
      const float* bias = expert_.in.bias.empty() ? nullptr : &expert_.in.bias[outputs.first];
      expert_.in.multiply(context_, outputs, {.in = in, .bias = bias, .out = out});
      const int sides = weights_.gated ? 2 : 1;
      for (int first = 0; first < outputs.count; first += kOutputRun) {
        const int count = std::min(kOutputRun, outputs.count - first) / sides;
        const Range all{0, rows_.count};
        activate_run(
            {.activation = args_.activation,
             .gate = part_of(out, all, {first, count}),
             .up = weights_.gated ? part_of(out, all, {first + count, count}) : Rows(),
             .out = part_of(args_.activated, rows_, {(outputs.first + first) / sides, count})});
      }
    });
  }

  void contract(int part, int parts, SumLocks& locks) const {
    for_each_piece(expert_.down.outputs, part, parts, [&](Range outputs) {
      const Rows out{scratch_, DType::float64, rows_.count, outputs.count, outputs.count + kRowGap};
      expert_.down.multiply(context_, outputs,
                            {.in = part_of(args_.activated, rows_, {0, expert_.width}),
                             .unit = weights_.unit,
                             .out = out});
      for (int row = 0; row < rows_.count; ++row) {
        double* totals = row_of<double>(out, row);
        if (!expert_.down.bias.empty()) add_bias(outputs, weight_of(row), totals);
        const int token = token_of(row);
        const std::scoped_lock lock(locks[(size_t{1} * token * parts + part) % locks.size()].mutex);
        write_totals(totals, outputs.count, true, row_of<double>(args_.out, token) + outputs.first);
      }
    });
  }

 private:
  int token_of(int row) const { return args_.order[rows_.first + row] / args_.per_token; }
  float weight_of(int row) const { return args_.choices[args_.order[rows_.first + row]].weight; }

  template <typename Visitor>
  static void for_each_piece(int outputs, int part, int parts, const Visitor& visit) {
    const Range share = share_of(ceil_div(outputs, kOutputRun), part, parts).times(kOutputRun);
    const int end = std::min(share.end(), outputs);
    for (int first = share.first; first < end; first += kMostOutputs)
      visit(Range::between(first, std::min(first + kMostOutputs, end)));
  }

  /// The tile's inputs. Those of consecutive tokens stay where they are.
  Rows gather() const {
    const Rows& in = args_.in;
    if (token_of(rows_.count - 1) - token_of(0) == rows_.count - 1)
      return part_of(in, {token_of(0), rows_.count}, {0, in.width});
    const Rows out{scratch_ + sizeof(float) * (kMostOutputs + kRowGap) * rows_.count, in.dtype,
                   rows_.count, in.width, round_up(in.width, kRowGap) + kRowGap};
    for (int row = 0; row < rows_.count; ++row)
      std::copy_n(row_of<float>(in, token_of(row)), in.width, row_of<float>(out, row));
    return out;
  }

  Floats limited_swiglu(Floats gate, Floats up) const {
    const Floats limit = splat(args_.swiglu_limit);
    gate = hn::IfThenElse(gate > limit, limit, gate);
    up = hn::IfThenElse(hn::Abs(up) > limit, hn::CopySign(limit, up), up);
    return (up + splat(1)) * gate * sigmoid_of(gate * splat(args_.swiglu_alpha));
  }

  /// With the routing weights.
  void activate_run(const ActivateArgs& run) const {
    const bool limited = args_.swiglu_limit > 0;
    if (!limited) activate(context_, run);
    for (int row = 0; row < rows_.count; ++row) {
      const Floats weight = splat(weight_of(row));
      float* out = row_of<float>(run.out, row);
      for (int i = 0, left = run.out.width; left > 0; i += kLanes, left -= kLanes) {
        const Floats value = limited
                                 ? limited_swiglu(load_some(row_of<float>(run.gate, row) + i, left),
                                                  load_some(row_of<float>(run.up, row) + i, left))
                                 : load_some(out + i, left);
        store_some(value * weight, out + i, left);
      }
    }
  }

  /// It may run on into the gap after the row.
  void add_bias(Range outputs, float weight, double* totals) const {
    for (int i = 0; i < outputs.count; i += kLanes) {
      const Floats bias = load_some(&expert_.down.bias[outputs.first + i], outputs.count - i);
      add_on_grid(bias * splat(weight), totals + i);
    }
  }

  Context& context_;
  const ExpertArgs& args_;
  const PackedExperts& weights_;
  const Expert& expert_;
  Range rows_;  ///< Of the sorted choices.
  std::byte* scratch_;
};

/// Fills `order` and `tiles`, with the largest tiles first, and returns how many those are.
int sort_choices(const ExpertArgs& args) {
  const std::vector<Expert>& experts = static_cast<const PackedExperts&>(*args.weights).experts;
  const auto for_each_held = [&](const auto& visit) {
    for (int index = 0; index < args.in.count * args.per_token; ++index) {
      const int expert = args.choices[index].expert;
      if (expert >= 0 && experts[expert].width > 0) visit(index, expert);
    }
  };
  int places[kMostExperts + 1];
  std::fill_n(places, experts.size(), 0);
  for_each_held([&](int /*index*/, int expert) { ++places[expert]; });
  int tiles = 0;
  for (int expert = 0, first = 0; expert < std::ssize(experts); ++expert) {
    const int count = std::exchange(places[expert], first);
    const int cuts = ceil_div(count, kMostTileRows);
    for (int cut = 0; cut < cuts; ++cut) {
      const Range rows = share_of(count, cut, cuts);
      args.tiles[tiles++] = {expert, first + rows.first, rows.count};
    }
    first += count;
  }
  for_each_held([&](int index, int expert) { args.order[places[expert]++] = index; });
  std::ranges::sort(args.tiles, args.tiles + tiles, std::greater(), [&](const ExpertTile& tile) {
    return tile.count * experts[tile.expert].width;
  });
  return tiles;
}

class CpuExperts final : public ExpertKernels {
 public:
  explicit CpuExperts(Context& context) : context_(context) {}

  std::unique_ptr<ExpertWeights> pack(const ExpertsSource& source) override {
    make_own_contexts();
    const auto pack_one = [&](const MatrixSource& matrix, std::vector<float>& bias) {
      Projection packed{.matrix = LOCKSTEP_ISA::pack(context_, matrix, source.type),
                        .outputs = matrix.outputs};
      packed.quantized = quantized::weights_of(packed.matrix.get());
      packed.bias = std::move(bias);
      return packed;
    };
    auto weights = std::make_unique<PackedExperts>();
    weights->gated = source.gated;
    weights->unit = source.unit;
    weights->experts.resize(source.widths.size());
    for (int index = 0; index < std::ssize(source.widths); ++index) {
      if (source.widths[index] == 0) continue;
      ExpertSource stored = source.open(index);
      Expert& expert = weights->experts[index];
      expert.width = source.widths[index];
      expert.in = pack_one(stored.in, stored.in_bias);
      expert.down = pack_one(stored.down, stored.down_bias);
    }
    return weights;
  }

  void route(const RouteArgs& args) override { route_tokens(context_, args); }

  void run(const ExpertArgs& args) override {
    ThreadPool& pool = context_.pool;
    if (!args.accumulate) {
      for_each_row(pool, args.out.count, args.out.width, [&](int row) {
        std::fill_n(row_of<double>(args.out, row), args.out.width, 0.0);
      });
    }
    const int tiles = sort_choices(args);
    if (tiles == 0) return;
    const int parts = pool.size() == 1 ? 1 : ceil_div(kTasksPerThread * pool.size(), tiles);
    const size_t pitch = TileWorker::scratch_bytes(args);
    auto* scratch = context_.workspace.reserve<std::byte>(pool.size() * pitch);
    const auto worker = [&](int task, int thread) {
      return TileWorker(own_[thread], args, args.tiles[task / parts], scratch + thread * pitch);
    };
    pool.run(tiles * parts,
             [&](int task, int thread) { worker(task, thread).expand(task % parts, parts); });
    pool.run(tiles * parts, [&](int task, int thread) {
      worker(task, thread).contract(task % parts, parts, locks_);
    });
  }

 private:
  void make_own_contexts() {
    const InstructionSet set{.has_bfloat16_dot = context_.has_bfloat16_dot,
                             .has_vnni = context_.has_vnni,
                             .rounds_matmul_inputs = context_.rounds_matmul_inputs,
                             .has_amx = context_.has_amx};
    // A thread may get its first task at any step, and must not allocate then.
    while (std::ssize(own_) < context_.pool.size())
      own_.emplace_back(1, set).workspace.reserve<std::byte>(1);
  }

  SumLocks locks_;
  Context& context_;
  std::deque<Context> own_;  ///< One for each thread, with no other threads in its pool.
};

}  // namespace

std::unique_ptr<ExpertKernels> make_expert_kernels(Context& context) {
  return std::make_unique<CpuExperts>(context);
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
