#include "kernels/cpu/operator_device.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "core/dtype.h"
#include "kernels/cpu/instruction_sets.h"
#include "kernels/operator_rules.h"

namespace lockstep::cpu {
namespace {

using Head = std::array<float, kMaxOperatorHeadDim>;

std::byte* element(const void* data, DType type, int64_t offset) {
  return static_cast<std::byte*>(const_cast<void*>(data)) + offset * size_of(type);
}

std::byte* head_at(const HeadTensor& tensor, const HeadIndex& at) {
  return element(tensor.data, tensor.dtype, at.offset_in(tensor));
}

Head widened(const void* from, DType type, int count) {
  Head head;
  convert(from, type, head.data(), DType::float32, count);
  return head;
}

void turn(Head& head, const RotaryTable& rotary, const HeadIndex& at) {
  const int64_t position = rotary.positions[at.sequence] + at.row * rotary.step;
  const auto angles = [&](const void* table, int64_t stride) {
    return widened(element(table, rotary.dtype, position * stride), rotary.dtype, rotary.pairs);
  };
  const Head cos = angles(rotary.cos, rotary.cos_stride);
  const Head sin = angles(rotary.sin, rotary.sin_stride);
  const Head given = head;
  for (int d = 0; d < 2 * rotary.pairs; ++d) {
    const auto [pair, partner, sign] = rotary_partner(rotary, d);
    head[d] = given[d] * cos[pair] + sign * given[partner] * sin[pair];
  }
}

void store_head(const StoreHeadsArgs& args, const HeadIndex& at) {
  const int64_t offset = stored_offset(args, at);
  if (offset < 0) return;
  const int head_dim = args.shape.head_dim;
  const std::byte* from = head_at(args.from, at);
  std::byte* to = element(args.to.data, args.to_type, offset);
  if (args.rotary.pairs == 0 && args.from.dtype == args.to_type) {
    std::memmove(to, from, head_dim * size_of(args.to_type));
    return;
  }
  Head head = widened(from, args.from.dtype, head_dim);
  if (args.rotary.pairs > 0) turn(head, args.rotary, at);
  for (int d = 0; d < head_dim; ++d) head[d] /= args.to.scale;
  convert(head.data(), DType::float32, to, args.to_type, head_dim);
}

void merge_head(const MergeStatesArgs& args, const HeadIndex& at) {
  const DType type = args.merged.out.dtype;
  const int head_dim = args.shape.head_dim;
  const MergeWeights weights = merge_weights(args, at);
  Head a = widened(head_at(args.a.out, at), type, head_dim);
  const Head b = widened(head_at(args.b.out, at), type, head_dim);
  for (int d = 0; d < head_dim; ++d) a[d] = weights.blend(a[d], b[d]);
  convert(a.data(), DType::float32, head_at(args.merged.out, at), type, head_dim);
  std::memcpy(head_at(args.merged.log_sum_exp, at), &weights.log_sum_exp, sizeof(float));
}

class CpuOperatorDevice final : public OperatorDevice {
 public:
  explicit CpuOperatorDevice(int threads) : context_(threads, set_) {}

  void set_stream(void* /*stream*/) override {}
  Buffer scratch(size_t bytes) override { return allocate(bytes, Memory::device); }

  void prepare(const PrepareArgs& args) override {
    for (int b = 0; b < args.count && valid(); ++b) fault_ = check_sequence(args, b, {});
    for (int b = 0; b < args.count; ++b) write_sequence(args, b, {}, valid());
  }

  void check_indices(const CheckIndicesArgs& args) override {
    for (int row = 0; row < args.rows && valid(); ++row) fault_ = check_row(args, row);
    for (int row = 0; row < args.rows; ++row) write_row(args, row, valid());
  }

  IndexFault take_fault() override { return std::exchange(fault_, {}); }

  void store_heads(const StoreHeadsArgs& args) override {
    for_each_head(args.shape, [&](const HeadIndex& at) { store_head(args, at); });
  }

  void attend(const AttendArgs& args) override { set_.kernels->attend(context_, args); }

  void clear_padding(const ClearPaddingArgs& args) override {
    for_each_head(args.shape, [&](const HeadIndex& at) {
      if (at.row < args.spans[at.sequence].query_len) return;
      std::memset(head_at(args.out, at), 0, args.shape.head_dim * size_of(args.out.dtype));
    });
  }

  void merge_states(const MergeStatesArgs& args) override {
    for_each_head(args.shape, [&](const HeadIndex& at) { merge_head(args, at); });
  }

  void copy_pairs(const CopyPairsArgs& args) override {
    const BlockRuns& pool = args.pool;
    context_.pool.run(args.count, [&](int64_t pair, int /*thread*/) {
      const int64_t from = args.pairs[2 * pair];
      const int64_t to = args.pairs[2 * pair + 1];
      for (int64_t n = 0; from >= 0 && n < pool.outer * pool.inner; ++n) {
        copy_bytes(run_at(pool, from, n), run_at(pool, to, n), pool.run_bytes);
      }
    });
  }

  void copy_bytes(const void* from, void* to, size_t bytes) override {
    std::memmove(to, from, bytes);
  }

 private:
  bool valid() const { return fault_.name == nullptr; }

  template <typename Work>
  void for_each_head(const HeadShape& shape, const Work& work) {
    constexpr int64_t kHeadsPerTask = 128;
    const int64_t count = head_count(shape);
    context_.pool.run(static_cast<int>(ceil_div(count, kHeadsPerTask)), [&](int task, int) {
      const int64_t end = std::min(count, (task + 1) * kHeadsPerTask);
      for (int64_t n = task * kHeadsPerTask; n < end; ++n) work(head_index(shape, n));
    });
  }

  InstructionSet set_ = choose_instruction_set({}, DType::float32);
  Context context_;
  IndexFault fault_;
};

}  // namespace
}  // namespace lockstep::cpu

std::unique_ptr<lockstep::OperatorDevice> lockstep::make_cpu_operator_device(int threads) {
  return std::make_unique<cpu::CpuOperatorDevice>(threads);
}
