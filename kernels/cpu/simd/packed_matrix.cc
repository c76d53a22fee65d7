#include "kernels/cpu/simd/packed_matrix.h"

#include <numeric>

#include "kernels/cpu/simd/block_coder.h"
#include "kernels/cpu/simd/dequantize.h"
#include "kernels/cpu/simd/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::LOCKSTEP_ISA {
namespace {

/// Rows are read in batches that stay in a core's cache. A task covers a few huge pages, so that
/// threads seldom fault on the same one.
constexpr size_t kStagingBytes = size_t{256} << 10;
constexpr int kBatchesPerTask = 16;
/// `load_transposed` reads this much at a time, and so past the end of a row.
constexpr size_t kQuadBytes = 16;
constexpr int kSurveyedPanels = 4;

/// One thread's way from a source's rows to plain panels.
class PanelReader {
 public:
  PanelReader(const MatrixSource& source, const PackedMatrix& matrix)
      : source_(source),
        matrix_(matrix),
        row_bytes_(matrix.inputs * size_of(matrix.dtype)),
        panel_bytes_(size_of(matrix.dtype) * matrix.blocks() * kBlockSteps * kPanelWidth) {}

  int batch() const { return static_cast<int>(ceil_div(kStagingBytes, panel_bytes_)); }
  size_t scratch_bytes() const {
    return round_up((batch() + 1) * panel_bytes_ + kQuadBytes, kCacheLine);
  }

  /// Reads at most `batch()` panels, and calls `visit(panel, plain)` for each. A plain matrix's go
  /// straight to their place.
  template <typename Visitor>
  void read(Range panels, std::byte* scratch, const Visitor& visit) const {
    std::byte* rows = scratch + panel_bytes_;
    const int first_row = panels.first * kPanelWidth;
    const int count = std::min(panels.count * kPanelWidth, matrix_.outputs - first_row);
    source_.read(first_row, count, rows);
    for (int i = 0; i < panels.count; ++i) {
      const int panel = panels.first + i;
      std::byte* to = matrix_.data && !matrix_.coded ? matrix_.panel(panel) : scratch;
      transpose(rows + row_bytes_ * i * kPanelWidth, count - i * kPanelWidth, to);
      visit(panel, to);
    }
  }

 private:
  /// The last row stands in for any that are missing, and the last step likewise.
  void transpose(const std::byte* dense, int count, std::byte* panel) const {
    const size_t size = size_of(matrix_.dtype);
    // The rows behind each vector of a 32-bit step, or behind each half of a 16-bit step's lanes.
    const std::byte* rows[2][kLanes];
    for (int column = 0; column < kPanelWidth; ++column) {
      const int place = place_of_column(matrix_.dtype, column);
      (size == 4 ? rows[place / kLanes][place % kLanes] : rows[place % 2][place / 2]) =
          dense + std::min(column, count - 1) * row_bytes_;
    }
    auto* to = reinterpret_cast<float*>(panel);
    const auto* end = reinterpret_cast<float*>(panel + row_bytes_ * kPanelWidth);
    const auto emit = [&](Floats vector) {
      if (to == end) return;
      store(vector, to);
      to += kLanes;
    };
    for (size_t offset = 0; offset < row_bytes_; offset += kQuadBytes) {
      Floats first[4];
      Floats second[4];
      load_transposed(rows[0], offset, first);
      load_transposed(rows[1], offset, second);
      LOCKSTEP_UNROLL
      for (int c = 0; c < 4; ++c) {
        const Words a = bits_of(first[c]);
        const Words b = bits_of(second[c]);
        emit(from_bits(size == 4 ? a : (a & word(0xffffU)) | hn::ShiftLeft<16>(b)));
        emit(from_bits(size == 4 ? b : hn::ShiftRight<16>(a) | (b & word(0xffff0000U))));
      }
    }
    const size_t step_bytes = size * kPanelWidth;
    for (size_t at = row_bytes_ * kPanelWidth; at < panel_bytes_; at += step_bytes) {
      std::memcpy(panel + at, panel + at - step_bytes, step_bytes);
    }
  }

  const MatrixSource& source_;
  const PackedMatrix& matrix_;
  size_t row_bytes_;
  size_t panel_bytes_;
};

/// Decides from a few panels whether to code a matrix, and how.
void choose_code(const PanelReader& reader, std::byte* scratch, PackedMatrix& matrix) {
  if (matrix.dtype != DType::bfloat16) return;
  ExponentSurvey survey;
  const int samples = std::min(kSurveyedPanels, matrix.panels());
  for (int sample = 0; sample < samples; ++sample) {
    const int panel = share_of(matrix.panels(), 2 * sample + 1, 2 * samples).first;
    reader.read({.first = panel, .count = 1}, scratch,
                [&](int, const std::byte* plain) { survey.add(plain, matrix.blocks()); });
  }
  const std::optional<int> offset = survey.best();
  if (!offset) return;
  matrix.coded = true;
  matrix.exponent_offset = *offset;
  matrix.first_escapes.resize(matrix.panels() + 1);
}

void add_column(const float* staged, int row, Range inputs, float scale, double* out) {
  for (int i = 0; i < inputs.count; ++i)
    out[inputs.first + i] += staged[i * kPanelWidth + row % kPanelWidth] * scale;
}

void add_row(const PackedMatrix& table, int row, float scale, double* out) {
  constexpr int kBlocksAtOnce = 16;
  for (int first = 0; first < table.inputs; first += kBlocksAtOnce * kBlockSteps) {
    alignas(kCacheLine) float staged[kBlocksAtOnce * kBlockSteps * kPanelWidth];
    const int count = std::min(kBlocksAtOnce * kBlockSteps, table.inputs - first);
    stage_blocks<FloatMath>(table, row / kPanelWidth,
                            {first / kBlockSteps, ceil_div(count, kBlockSteps)}, staged);
    add_column(staged, row, {first, count}, scale, out);
  }
}

void add_row(const quantized::Weights& table, int row, float scale, double* out) {
  for (int block = 0; block < table.layout.blocks; ++block) {
    alignas(kCacheLine) float staged[kGroup * kPanelWidth];
    const Range span = table.layout.span_of(block);
    if (span.count > 0) stage_quantized(table, row - row % kPanelWidth, span, staged);
    add_column(staged, row, span, scale, out);
  }
}

}  // namespace

std::unique_ptr<Matrix> pack(Context& context, const MatrixSource& source, DType type) {
  if (source.form.codes != Quantization::none) return pack_quantized(context, source, type);
  auto matrix = std::make_unique<PackedMatrix>();
  matrix->dtype = type;
  matrix->outputs = source.outputs;
  matrix->inputs = source.inputs;
  const int panels = matrix->panels();
  if (panels == 0 || source.inputs == 0) return matrix;

  const PanelReader reader(source, *matrix);
  const int threads = context.pool.size();
  auto* scratch = context.workspace.reserve<std::byte>(threads * reader.scratch_bytes());
  choose_code(reader, scratch, *matrix);
  // `CodedBlocks` reads a little before its first block.
  const auto memory = context.weights.take(kCacheLine + panels * matrix->panel_bytes());
  context.weights.fault_in(context.pool);
  matrix->data = {memory, memory.get() + kCacheLine};

  const int batch = reader.batch();
  const int tasks = std::min(panels, round_up(ceil_div(panels, batch * kBatchesPerTask), threads));
  std::vector<std::vector<Escape>> escapes(tasks);
  context.pool.run(tasks, [&](int task, int thread) {
    const auto code = [&](int panel, const std::byte* plain) {
      if (!matrix->coded) return;
      const size_t before = escapes[task].size();
      code_panel(plain, matrix->blocks(), matrix->exponent_offset, matrix->panel(panel),
                 escapes[task]);
      matrix->first_escapes[panel + 1] = escapes[task].size() - before;
    };
    const Range share = share_of(panels, task, tasks);
    for (int first = share.first; first < share.end(); first += batch) {
      reader.read(Range::between(first, std::min(first + batch, share.end())),
                  scratch + thread * reader.scratch_bytes(), code);
    }
  });
  if (!matrix->coded) return matrix;
  std::vector<size_t>& firsts = matrix->first_escapes;
  std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
  matrix->escapes.reserve(firsts.back());
  for (const auto& part : escapes) {
    matrix->escapes.insert(matrix->escapes.end(), part.begin(), part.end());
  }
  return matrix;
}

void embed(Context& context, const EmbedArgs& args) {
  const quantized::Weights* quantized = quantized::weights_of(args.table);
  const auto* packed = dynamic_cast<const PackedMatrix*>(args.table);
  const int rows = packed != nullptr ? packed->outputs : quantized->layout.outputs;
  for_each_row(context.pool, args.out.count, int64_t{args.out.width} * kLanes, [&](int index) {
    const int32_t entry = args.tokens[index];
    const int row = (entry < 0 ? args.previous_tokens[-1 - entry] : entry) - args.first_token;
    auto* out = row_of<double>(args.out, index);
    if (!args.accumulate) std::fill_n(out, args.out.width, 0.0);
    if (row < 0 || row >= rows) return;
    packed != nullptr ? add_row(*packed, row, args.scale, out)
                      : add_row(*quantized, row, args.scale, out);
  });
}

}  // namespace lockstep::cpu::LOCKSTEP_ISA
HWY_AFTER_NAMESPACE();
