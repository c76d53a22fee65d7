#include "parallel/weights/expert_weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <memory>
#include <optional>

#include "core/arithmetic.h"

namespace lockstep {
namespace {

/// With more experts than this for each rank, ranks hold whole ones.
constexpr int kMostSlicedPerRank = 16;

/// One expert's tensors as [outputs, inputs], however they are stored.
struct Projections {
  ModuleReader gate;
  ModuleReader up;  ///< Unused if it is ungated.
  ModuleReader down;
  std::vector<float> gate_bias;
  std::vector<float> up_bias;
  std::vector<float> down_bias;
};

/// The gate and the up projection are one matrix. Where their forms differ, it holds their values.
WeightForm joint_form(const WeightForm& gate, const WeightForm& up) {
  return gate == up ? gate : WeightForm();
}

ExpertSource slice(const StoredExperts& stored, Projections parts, Range kept, DType type) {
  const bool gated = !stored.names.up.empty();
  if (gated && parts.gate.form != parts.up.form) {
    parts.gate = dequantized(parts.gate, type);
    parts.up = dequantized(parts.up, type);
  }
  ExpertSource source;
  std::vector<ModuleRows> runs;
  const auto add = [&](const ModuleReader& reader, const std::vector<float>& bias, Range run) {
    runs.push_back({reader, run});
    if (stored.bias) std::copy_n(&bias[run.first], run.count, std::back_inserter(source.in_bias));
  };
  const int length = gated ? kGateRun : kept.count;
  for (int first = kept.first; first < kept.end(); first += length) {
    const Range run{first, std::min(length, kept.end() - first)};
    add(parts.gate, parts.gate_bias, run);
    if (gated) add(parts.up, parts.up_bias, run);
  }
  source.in = stack_rows(std::move(runs), {0, stored.size}, 0, size_of(type));
  source.down = stack_rows({{parts.down, {0, stored.size}}}, kept, kMlpUnit, size_of(type));
  if (kept.first == 0) source.down_bias = parts.down_bias;
  return source;
}

std::string prefix_of(const StoredExperts& stored, int expert) {
  return stored.alone ? "" : fmt::format("{}.{}.", stored.names.prefix, expert);
}

Projections open_apart(const StoredExperts& stored, const WeightLoader& loader, int expert) {
  const ExpertNames& names = stored.names;
  const std::string prefix = prefix_of(stored, expert);
  const auto open = [&](const std::string& name, int outputs, int inputs, auto& bias) {
    if (stored.bias) bias = loader.floats(prefix + name + ".bias", {outputs}, {0, outputs});
    return loader.open({prefix + name, outputs, inputs}, Role::linear);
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
                       Range kept) {
  const ExpertNames& names = stored.names;
  const size_t element = size_of(loader.format().type);
  const int count = stored.count;
  const int size = stored.size;
  const int width = stored.width;
  const bool gated = !names.up.empty();
  const int outputs = gated ? 2 * width : width;
  // Either tensor may be square, but those of gated experts are never both so.
  const auto shows_a_turn = [&](const std::string& name, int rows, int columns) {
    return rows != columns && loader.has(name, {count, columns, rows});
  };
  const bool turned =
      shows_a_turn(names.fused_in, outputs, size) || shows_a_turn(names.fused_down, size, width);
  const auto floats_of = [&](const Module& module) {
    const int rows = turned ? module.inputs : module.outputs;
    const int columns = turned ? module.outputs : module.inputs;
    TensorReader read =
        spaced(loader.tensor(module.name, {count, rows, columns}), expert * rows, 1, element);
    return turned ? transposed(read, element) : read;
  };
  const auto codes_of = [&](Module module) {
    module.turned &= loader.has(module.name);  // Packed tensors have other names, and no turn.
    return loader.open_coded(module, Role::linear);
  };

  const int step = names.interleaved ? 2 : 1;
  const int first_up = names.interleaved ? 1 : width;
  const Module in{names.fused_in, outputs, size, count, expert, turned};
  const std::optional<ModuleReader> in_codes = codes_of(in);
  TensorReader in_floats = in_codes ? TensorReader() : floats_of(in);
  if (!in_codes && names.interleaved)
    in_floats = held(in_floats, kept.times(step), {0, size}, element);
  const auto part = [&](int first) {
    if (in_codes) return every_nth_row(*in_codes, first, step);
    TensorReader read = spaced(in_floats, first, step, element);
    if (turned && !names.interleaved) read = held(read, kept, {0, size}, element);
    return loader.from_floats(read, in, Role::linear);
  };
  Projections parts;
  parts.gate = part(0);
  if (gated) parts.up = part(first_up);
  const Module down{names.fused_down, size, width, count, expert, turned};
  if (std::optional<ModuleReader> codes = codes_of(down)) {
    parts.down = std::move(*codes);
  } else {
    const TensorReader read = floats_of(down);
    parts.down = loader.from_floats(turned ? held(read, {0, size}, kept, element) : read, down,
                                    Role::linear);
  }
  if (!stored.bias) return parts;
  const std::vector<float> bias = loader.row(names.fused_in + "_bias", {count, outputs}, expert);
  for (int column = 0; column < width; ++column) {
    parts.gate_bias.push_back(bias[column * step]);
    if (gated) parts.up_bias.push_back(bias[first_up + column * step]);
  }
  parts.down_bias = loader.row(names.fused_down + "_bias", {count, size}, expert);
  return parts;
}

bool is_fused(const StoredExperts& stored, const WeightLoader& loader) {
  const ExpertNames& names = stored.names;
  if (stored.alone || names.fused_in.empty()) return false;
  // Random codes go by the names that `plan` uses.
  if (loader.source().is_random()) return names.usually_fused && !loader.format().scheme;
  for (const char* ending : {"", "_blocks", "_packed"}) {
    if (loader.has(names.fused_in + ending)) return true;
  }
  return names.usually_fused && !loader.source().has_module(prefix_of(stored, 0) + names.gate);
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

ExpertSource StoredExperts::plan(const WeightFormat& format, int expert, Range columns) const {
  const std::string prefix = prefix_of(*this, expert);
  const auto form_of = [&](const std::string& name) {
    return format.form_of(prefix + name, Role::linear);
  };
  ExpertSource source;
  source.in = {.outputs = columns.count, .inputs = size, .form = form_of(names.gate)};
  if (!names.up.empty()) {
    source.in.outputs *= 2;
    source.in.form = joint_form(source.in.form, form_of(names.up));
  }
  source.down = {size, columns.count, {}, form_of(names.down), kMlpUnit, columns.first};
  return source;
}

ExpertSource StoredExperts::open(const WeightLoader& loader, int expert, Range columns) const {
  return slice(*this,
               is_fused(*this, loader) ? open_fused(*this, loader, expert, columns)
                                       : open_apart(*this, loader, expert),
               columns, loader.format().type);
}

}  // namespace lockstep
