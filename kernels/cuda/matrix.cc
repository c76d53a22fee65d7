#include "kernels/cuda/matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <future>
#include <vector>

#include "core/dtype.h"
#include "kernels/cuda/check.h"
#include "kernels/quantized/packer.h"

namespace lockstep::cuda {
namespace {

constexpr size_t kStageBytes = 32 << 20;
/// One thread reads the page cache at a fraction of the bus's speed, so a stage takes several.
constexpr size_t kBytesPerThread = kStageBytes / 8;
/// Quantising is slower still.
constexpr size_t kQuantizedBytesPerThread = kStageBytes / 32;

int items_in(size_t bytes, size_t item_bytes) {
  return static_cast<int>(std::max<size_t>(bytes / item_bytes, 1));
}

}  // namespace

void MatrixLoader::Items::write_in_threads(int first, int run, std::byte* to) const {
  const int share = items_in(bytes_per_thread, bytes);
  std::vector<std::future<void>> others;
  for (int item = share; item < run; item += share) {
    others.push_back(std::async(std::launch::async, std::cref(write), first + item,
                                std::min(share, run - item), to + item * bytes));
  }
  write(first, std::min(share, run), to);
  for (std::future<void>& other : others) other.get();
}

MatrixLoader::MatrixLoader(const Queue& queue, DType type)
    : queue_(queue), type_(type), stages_{Stage(queue), Stage(queue)} {}

std::unique_ptr<Matrix> MatrixLoader::load(const MatrixSource& source) {
  if (source.form.codes != Quantization::none) {
    auto weights = std::make_unique<quantized::Weights>(source);
    weights->data = allocate(bytes_of(source));
    load_into(source, weights->data.get());
    return weights;
  }
  auto matrix = std::make_unique<DeviceMatrix>();
  matrix->data = allocate_device(queue_.device(), bytes_of(source));
  load_into(source, matrix->data.get());
  matrix->outputs = source.outputs;
  matrix->inputs = source.inputs;
  return matrix;
}

MatrixLoader::Items MatrixLoader::items_of(const MatrixSource& source) const {
  if (source.form.codes == Quantization::none)
    return {source.outputs, source.inputs * size_of(type_), kBytesPerThread, source.read};
  const auto write = [this, &source](int first, int count, std::byte* to) {
    quantized::pack_panels(source, type_, first, count, to);
  };
  const quantized::Layout layout(source);
  return {layout.panels, layout.panel_bytes, kQuantizedBytesPerThread, write};
}

size_t MatrixLoader::bytes_of(const MatrixSource& source) const {
  const Items items = items_of(source);
  return items.count * items.bytes;
}

void MatrixLoader::load_into(const MatrixSource& source, std::byte* to) {
  load_items(items_of(source), to);
}

void MatrixLoader::load_rows(int count, size_t row_bytes, const Writer& write, std::byte* to) {
  load_items({count, row_bytes, kQuantizedBytesPerThread, write}, to);
}

void MatrixLoader::send(std::span<const std::byte> bytes, std::byte* to) {
  const auto write = [&](int, int, std::byte* stage) {
    std::memcpy(stage, bytes.data(), bytes.size());
  };
  load_rows(1, bytes.size(), write, to);
}

std::shared_ptr<std::byte> MatrixLoader::allocate(size_t bytes) const {
  const std::shared_ptr<std::byte[]> shared = allocate_device(queue_.device(), bytes);
  return {shared, shared.get()};
}

void MatrixLoader::load_items(const Items& items, std::byte* to) {
  if (items.bytes == 0) return;
  const int stage_items = items_in(kStageBytes, items.bytes);
  for (int first = 0; first < items.count; first += stage_items) {
    const int count = std::min(stage_items, items.count - first);
    Stage& stage = next_stage(count * items.bytes);
    items.write_in_threads(first, count, stage.memory.get());
    check(cudaMemcpyAsync(to + first * items.bytes, stage.memory.get(), count * items.bytes,
                          cudaMemcpyHostToDevice, queue_.stream()),
          "cudaMemcpyAsync");
    stage.sent.record();
  }
}

MatrixLoader::Stage& MatrixLoader::next_stage(size_t bytes) {
  Stage& stage = stages_[turn_++ % stages_.size()];
  stage.sent.wait({});
  if (stage.bytes < bytes) {
    stage.memory = allocate_pinned(queue_.device(), std::bit_ceil(bytes));
    stage.bytes = std::bit_ceil(bytes);
  }
  return stage;
}

}  // namespace lockstep::cuda
