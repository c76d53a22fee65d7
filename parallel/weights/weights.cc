#include "parallel/weights/weights.h"

#include <algorithm>
#include <map>

#include "kernels/quantized/format.h"

namespace lockstep {

namespace {

/// Cuts the segments wherever the form changes. `form_at` takes a segment's number.
template <typename FormAt>
std::vector<Range> runs_of(const std::vector<Segment>& segments, const FormAt& form_at) {
  std::vector<Range> runs;
  for (int i = 0; i < std::ssize(segments); ++i) {
    if (i == 0 || form_at(i) != form_at(i - 1)) runs.push_back({i, 0});
    ++runs.back().count;
  }
  return runs;
}

WeightForm form_in(const Segment& segment, WeightForm form) {
  const bool widens = segment.precise && form == WeightForm{Quantization::int4};
  return widens ? WeightForm{Quantization::int8} : form;
}

}  // namespace

WeightForm WeightFormat::form_of_floats(Role role) const {
  if (role == Role::plain) return {};
  return quantization == Quantization::fp8 ? kRoundedFp8 : WeightForm{quantization};
}

WeightForm WeightFormat::form_of(const std::string& module, Role role) const {
  const WeightCodec* codec = scheme ? scheme->expected(module, role) : nullptr;
  return codec ? codec->form : form_of_floats(role);
}

uint64_t WeightFormat::bytes_of(const MatrixSource& matrix) const {
  if (matrix.form.codes != Quantization::none) return quantized::Layout(matrix).bytes();
  return size_of(type) * matrix.outputs * matrix.inputs;
}

std::string WeightFormat::name() const {
  if (scheme) return scheme->name();
  if (quantization == Quantization::none) return std::string(name_of(type));
  return quantization == Quantization::fp8    ? "fp8"
         : quantization == Quantization::int8 ? "int8"
                                              : "int4";
}

int WeightSpec::kept_outputs() const {
  int outputs = 0;
  for (const Segment& segment : segments) outputs += segment.kept.count;
  return outputs;
}

uint64_t WeightSpec::kept_bytes(const WeightFormat& format) const {
  std::vector<WeightForm> forms;
  forms.reserve(segments.size());
  for (const Segment& segment : segments)
    forms.push_back(form_in(segment, format.form_of(segment.name, role)));
  uint64_t bytes = bias ? kept_outputs() * sizeof(float) : 0;
  for (const Range run : runs_of(segments, [&](int i) { return forms[i]; })) {
    MatrixSource matrix{.inputs = kept_inputs.count,
                        .form = forms[run.first],
                        .unit = unit,
                        .first_input = kept_inputs.first};
    for (int i = run.first; i < run.end(); ++i) matrix.outputs += segments[i].kept.count;
    bytes += format.bytes_of(matrix);
  }
  return bytes;
}

Buffer upload(Backend& backend, std::span<const std::byte> bytes) {
  Buffer memory = backend.allocate(bytes.size(), Memory::device);
  if (bytes.empty()) return memory;
  const Buffer staging = backend.allocate(bytes.size(), Memory::staging);
  std::ranges::copy(bytes, staging.get());
  backend.upload(staging.get(), memory.get(), bytes.size());
  const std::unique_ptr<Event> uploaded = backend.make_event();
  uploaded->record();
  uploaded->wait([] {});
  return memory;
}

std::optional<ModuleReader> WeightLoader::open_coded(const Module& module, Role role) const {
  if (source_.is_random()) {
    const WeightForm form = format_.form_of(module.name, role);
    if (!form.is_stored()) return std::nullopt;
    ModuleReader reader = random_codes(module.name, form);
    const WeightCodec* codec =
        format_.scheme ? format_.scheme->expected(module.name, role) : nullptr;
    reader.fp8_activations = codec && codec->fp8_activations;
    return reader;
  }
  static const WeightScheme kNoScheme;
  auto reader = (format_.scheme ? *format_.scheme : kNoScheme).open({source_, module}, role);
  if (reader && role == Role::plain) return dequantized(*reader, format_.type);
  return reader;
}

ModuleReader WeightLoader::from_floats(TensorReader read, const Module& module, Role role) const {
  const WeightForm form = format_.form_of_floats(role);
  if (form == kRoundedFp8) return rounded_to_fp8(std::move(read), format_.type, module.inputs);
  return {form, std::move(read)};
}

ModuleReader WeightLoader::open(const Module& module, Role role, bool is_transposed) const {
  if (std::optional<ModuleReader> coded = open_coded(module, role)) return std::move(*coded);
  const std::string name = module.name + ".weight";
  return from_floats(is_transposed ? transposed(tensor(name, {module.inputs, module.outputs}),
                                                size_of(format_.type))
                                   : tensor(name, {module.outputs, module.inputs}),
                     module, role);
}

bool WeightLoader::has(const std::string& name, const std::vector<int64_t>& shape) const {
  const StoredTensor* tensor = source_.find(name);
  return tensor && tensor->shape == shape;
}

std::vector<float> WeightLoader::row(const std::string& name, const std::vector<int64_t>& shape,
                                     int index) const {
  std::vector<float> values(shape.back());
  source_.open(name, shape, DType::float32)({index, 1}, {0, static_cast<int>(shape.back())},
                                            values.data());
  return values;
}

std::vector<MatrixPart> WeightLoader::matrices(const WeightSpec& spec) const {
  std::map<std::string, ModuleReader> readers;  // A tensor may have a segment for each head.
  std::vector<ModuleRows> parts;
  for (const Segment& segment : spec.segments) {
    const std::string& name = segment.name;
    if (!readers.contains(name))
      readers[name] = open({name, segment.outputs, spec.inputs}, spec.role, spec.transposed);
    ModuleReader& reader = parts.emplace_back(ModuleRows{readers[name], segment.kept}).reader;
    reader.form = form_in(segment, reader.form);
  }
  std::vector<MatrixPart> matrices;
  int first = 0;
  for (const Range run : runs_of(spec.segments, [&](int i) { return parts[i].reader.form; })) {
    const MatrixSource source = stack_rows({parts.begin() + run.first, parts.begin() + run.end()},
                                           spec.kept_inputs, spec.unit, size_of(format_.type));
    matrices.push_back({backend_.pack(source), {first, source.outputs}});
    first += source.outputs;
  }
  return matrices;
}

DeviceVector WeightLoader::bias(const WeightSpec& spec) const {
  if (!spec.bias) return {};
  std::vector<float> values;
  for (const Segment& segment : spec.segments) {
    const std::vector<float> part = floats(segment.name + ".bias", {segment.outputs}, segment.kept);
    values.insert(values.end(), part.begin(), part.end());
  }
  return {backend_, values};
}

std::vector<float> WeightLoader::floats(const std::string& name, const std::vector<int64_t>& shape,
                                        Range columns) const {
  const TensorReader read = source_.open(name, shape, DType::float32);
  const Range rows{0, shape.size() > 1 ? static_cast<int>(shape.front()) : 1};
  std::vector<float> values(size_t{1} * rows.count * columns.count);
  if (!values.empty()) read(rows, columns, values.data());
  return values;
}

}  // namespace lockstep
