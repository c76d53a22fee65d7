#include "kernels/cpu/quantized_weights.h"

#include <algorithm>

#include "core/range.h"
#include "kernels/quantized/quantizer.h"

namespace lockstep::cpu {
namespace {

constexpr int kTasksPerThread = 4;
constexpr int kTokensPerTask = 16;

template <typename Format>
void add_row(const quantized::Weights& table, int row, float scale, double* out) {
  const std::byte* block = table.panel(row / quantized::kPanel);
  for (int group = 0; group < table.layout.groups; ++group, block += Format::kBlockBytes) {
    const auto [first, count] = table.layout.span_of(group);
    for (int i = 0; i < count; ++i) {
      out[first + i] += quantized::weight_of<Format>(block, row % quantized::kPanel, i) * scale;
    }
  }
}

void embed_token(const EmbedArgs& args, int index) {
  const auto& table = static_cast<const quantized::Weights&>(*args.table);
  const int32_t entry = args.tokens[index];
  const int row = (entry < 0 ? args.previous_tokens[-1 - entry] : entry) - args.first_token;
  double* out = static_cast<double*>(args.out.data) + index * args.out.stride;
  if (!args.accumulate) std::fill_n(out, args.out.width, 0.0);
  if (row < 0 || row >= table.layout.outputs) return;
  quantized::with_format(table.layout.type, [&]<typename Format>(Format) {
    add_row<Format>(table, row, args.scale, out);
  });
}

}  // namespace

std::unique_ptr<Matrix> pack_quantized(Context& context, const MatrixSource& source, DType type) {
  auto weights = std::make_unique<quantized::Weights>(source);
  const quantized::Layout& layout = weights->layout;
  if (layout.bytes() == 0) return weights;
  weights->data = context.weights.take(layout.bytes());
  const int tasks = std::min(layout.panels, kTasksPerThread * context.pool.size());
  context.pool.run(tasks, [&](int task, int /*thread*/) {
    const Range panels = share_of(layout.panels, task, tasks);
    quantized::quantize(source, type, panels.first, panels.count, weights->panel(panels.first));
  });
  return weights;
}

void embed_quantized(Context& context, const EmbedArgs& args) {
  const int tasks = ceil_div(args.out.count, kTokensPerTask);
  context.pool.run(tasks, [&](int task, int /*thread*/) {
    const Range tokens = share_of(args.out.count, task, tasks);
    for (int index = tokens.first; index < tokens.end(); ++index) embed_token(args, index);
  });
}

}  // namespace lockstep::cpu
