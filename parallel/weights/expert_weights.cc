#include "parallel/weights/expert_weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

/// With more experts than this for each rank, ranks hold whole ones.
constexpr int kMostSlicedPerRank = 16;

/// One expert's tensors as [outputs, inputs], however they are stored.
struct Projections {
  TensorReader gate;
  TensorReader up;  ///< Empty if it is ungated.
  TensorReader down;
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
};

/// Calls `visit(is_up, columns, row)` for the runs that make up some rows of the first projection.
template <typename Visitor>
void for_each_run(Range rows, int width, bool gated, const Visitor& visit) {
  if (!gated) return visit(false, rows, 0);
  for (int row = rows.first; row < rows.end();) {
    const int first = row / (2 * kGateRun) * kGateRun;
    const int run = std::min(kGateRun, width - first);
    const int within = row - 2 * first;
    const int count = std::min(run - within % run, rows.end() - row);
    visit(within >= run, Range{first + within % run, count}, row - rows.first);
    row += count;
  }
}

ExpertSource slice(const StoredExperts& stored, const Projections& parts, Range kept,
                   size_t element) {
  const bool gated = static_cast<bool>(parts.up);
  const int size = stored.size;
  const int outputs = (gated ? 2 : 1) * kept.count;
  const auto read_in = [=, gate = parts.gate, up = parts.up](int first, int count, void* to) {
    for_each_run({first, count}, kept.count, gated, [&](bool is_up, Range run, int row) {
      (is_up ? up : gate)({kept.first + run.first, run.count}, {0, size},
                          static_cast<std::byte*>(to) + element * row * size);
    });
  };
  const auto read_down = [kept, down = parts.down](int first, int count, void* to) {
    down({first, count}, kept, to);
  };
  ExpertSource source;
  source.in = {outputs, size, read_in, {stored.quantization}};
  source.down = {size, kept.count, read_down, {stored.quantization}, kMlpUnit};
  if (!stored.bias) return source;
  source.in_bias.resize(outputs);
  for_each_run({0, outputs}, kept.count, gated, [&](bool is_up, Range run, int row) {
    std::copy_n(&(is_up ? parts.up_bias : parts.gate_bias)[kept.first + run.first], run.count,
                &source.in_bias[row]);
  });
  if (kept.first == 0) source.down_bias = parts.down_bias;
  return source;
}

Projections open_apart(const StoredExperts& stored, const WeightLoader& loader,
                       const std::string& prefix) {
  const ExpertNames& names = stored.names;
  const auto open = [&](const std::string& name, int outputs, int inputs, auto& bias) {
    if (stored.bias) bias = loader.floats(prefix + name + ".bias", {outputs}, {0, outputs});
    return loader.tensor(prefix + name + ".weight", {outputs, inputs});
  };
  Projections parts;
  parts.gate = open(names.gate, stored.width, stored.size, parts.gate_bias);
  if (!names.up.empty()) parts.up = open(names.up, stored.width, stored.size, parts.up_bias);
  parts.down = open(names.down, stored.size, stored.width, parts.down_bias);
  return parts;
}

/// Row r is row `first + r * step` of what `read` gives.
TensorReader spaced(TensorReader read, int first, int step, size_t element) {
  return [=, read = std::move(read)](Range rows, Range columns, void* to) {
    if (step == 1) return read({first + rows.first, rows.count}, columns, to);
    for (int row = 0; row < rows.count; ++row) {
      read({first + (rows.first + row) * step, 1}, columns,
           static_cast<std::byte*>(to) + element * row * columns.count);
    }
  };
}

/// Reads a rectangle at once, and serves its parts. A few rows of a transposed matrix would touch
/// all of its pages.
TensorReader held(const TensorReader& read, Range all_rows, Range all_columns, size_t element) {
  const size_t pitch = element * all_columns.count;
  const auto data = std::make_shared<std::vector<std::byte>>(all_rows.count * pitch);
  read(all_rows, all_columns, data->data());
  return [=](Range rows, Range columns, void* to) {
    const size_t bytes = element * columns.count;
    const std::byte* from = data->data() + (rows.first - all_rows.first) * pitch +
                            (columns.first - all_columns.first) * element;
    for (int row = 0; row < rows.count; ++row)
      std::memcpy(static_cast<std::byte*>(to) + row * bytes, from + row * pitch, bytes);
  };
}

Projections open_fused(const StoredExperts& stored, const WeightLoader& loader, int expert,
                       Range kept, size_t element) {
  const ExpertNames& names = stored.names;
  const int count = stored.count;
  const int size = stored.size;
  const int width = stored.width;
  const bool gated = !names.up.empty();
  const int outputs = gated ? 2 * width : width;
  // Either tensor may be square, but those of gated experts are never both so.
  const bool turned = !(loader.has(names.fused_in, {count, outputs, size}) &&
                        loader.has(names.fused_down, {count, size, width})) &&
                      loader.has(names.fused_in, {count, size, outputs}) &&
                      loader.has(names.fused_down, {count, width, size});
  const auto open = [&](const std::string& name, int rows, int columns) {
    if (turned) std::swap(rows, columns);
    TensorReader read =
        spaced(loader.tensor(name, {count, rows, columns}), expert * rows, 1, element);
    return turned ? transposed(read, element) : read;
  };
  const int step = names.interleaved ? 2 : 1;
  const int first_up = names.interleaved ? 1 : width;
  TensorReader in = open(names.fused_in, outputs, size);
  if (names.interleaved) in = held(in, kept.times(step), {0, size}, element);
  const auto part = [&](int first) {
    const TensorReader read = spaced(in, first, step, element);
    return turned && !names.interleaved ? held(read, kept, {0, size}, element) : read;
  };
  Projections parts;
  parts.gate = part(0);
  if (gated) parts.up = part(first_up);
  parts.down = open(names.fused_down, size, width);
  if (turned) parts.down = held(parts.down, {0, size}, kept, element);
  if (!stored.bias) return parts;
  const std::vector<float> bias = loader.row(names.fused_in + "_bias", {count, outputs}, expert);
  for (int column = 0; column < width; ++column) {
    parts.gate_bias.push_back(bias[column * step]);
    if (gated) parts.up_bias.push_back(bias[first_up + column * step]);
  }
  parts.down_bias = loader.row(names.fused_down + "_bias", {count, size}, expert);
  return parts;
}

size_t element_of(const WeightLoader& loader) {
  return size_of(loader.backend().traits().weight_type);
}

}  // namespace

int ExpertDeal::parts() const {
  return experts > kMostSlicedPerRank * ranks ? 1 : std::min(ranks, ceil_div(width, kMlpUnit));
}

// The ranks with a unit more than the others come first, so moving on by all of an expert's units
// evens out the totals.
int ExpertDeal::first_rank(int expert) const {
  return expert * (parts() == 1 ? 1 : ceil_div(width, kMlpUnit)) % ranks;
}

Range ExpertDeal::columns(int expert, int rank) const {
  const int part = (rank + ranks - first_rank(expert)) % ranks;
  return part < parts() ? deal(width, kMlpUnit, part, parts()) : Range();
}

ExpertSource StoredExperts::open(const WeightLoader& loader, int expert, Range columns) const {
  const size_t element = element_of(loader);
  const bool fused =
      names.prefix.empty() || (!names.fused_in.empty() && loader.has(names.fused_in));
  return slice(*this,
               fused ? open_fused(*this, loader, expert, columns, element)
                     : open_apart(*this, loader, fmt::format("{}.{}.", names.prefix, expert)),
               columns, element);
}

ExpertSource StoredExperts::open_alone(const WeightLoader& loader, Range columns) const {
  return slice(*this, open_apart(*this, loader, ""), columns, element_of(loader));
}

}  // namespace lockstep
