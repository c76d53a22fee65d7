// Runs one item of a batch at a time, and only as far as its lengths reach.

#include "kernels/cuda/cudnn/headers.h"

#ifdef LOCKSTEP_HAS_CUDNN

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/failure.h"
#include "tests/cuda_emulator/libraries/cudnn_interpreter.h"

namespace lockstep::emulator {
namespace {

using Index = std::array<int64_t, 3>;

/// One item of a tensor. A dimension of 1 is broadcast.
struct Cube {
  explicit Cube(const Index& of_size) : size(of_size), values(size[0] * size[1] * size[2]) {}

  float at(const Index& i) const {
    return values[(i[0] % size[0] * size[1] + i[1] % size[1]) * size[2] + i[2] % size[2]];
  }
  template <typename Visitor>
  Cube& each(Visitor visit) {
    for (int64_t n = 0; float& value : values) {
      visit(Index{n / size[2] / size[1], n / size[2] % size[1], n % size[2]}, value);
      ++n;
    }
    return *this;
  }

  Index size;
  std::vector<float> values;
};

int64_t id_of(const Described& tensor) { return tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID); }
int64_t extent(const Described& tensor, int axis) {
  return tensor.number(CUDNN_ATTR_TENSOR_DIMENSIONS, axis);
}

float apply(int64_t mode, float x, float b, float t) {
  switch (mode) {
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_CMP_LT:
      return x < b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_LOGICAL_AND:
      return x != 0 && b != 0 ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      refuse(cudaErrorInvalidValue, "cuDNN's pointwise mode {} is not emulated", mode);
  }
}

struct Interpreter {
  std::map<int64_t, int64_t> addresses;
  std::map<int64_t, float> scalars;
  int device = 0;
  float error = 0;
  int64_t item = 0;
  std::map<int64_t, Cube> made;

  void* address(const Described& tensor, int64_t first, const Index& i) const {
    const auto stride = [&](int axis) { return tensor.number(CUDNN_ATTR_TENSOR_STRIDES, axis); };
    int64_t offset = first * stride(0);
    if (tensor.parts.contains(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC))
      offset = whole(tensor.part(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC));
    for (int axis = 0; axis < 3; ++axis) offset += i[axis] * stride(axis + 1);
    const int bytes = tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_INT32 ? 4 : 2;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): attributes are held as numbers.
    auto* at = reinterpret_cast<void*>(addresses.at(id_of(tensor)) + offset * bytes);
    require_memory(at, bytes, device, "an element that cuDNN uses");
    return at;
  }

  int32_t whole(const Described& tensor, int64_t index = 0) const {
    return *static_cast<int32_t*>(address(tensor, item, {0, index, 0}));
  }

  static bool is_half(const Described& tensor) {
    return tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_HALF;
  }

  float real(const Described& tensor, int64_t first, const Index& i) const {
    void* at = address(tensor, first, i);
    return is_half(tensor) ? static_cast<float>(*static_cast<__half*>(at))
                           : static_cast<float>(*static_cast<__nv_bfloat16*>(at));
  }

  /// Of a tensor in memory, only the first `rows` are read.
  Cube input(const Described& tensor, int64_t rows = 0) const {
    if (const auto found = made.find(id_of(tensor)); found != made.end()) return found->second;
    if (rows > 0) {
      return Cube({extent(tensor, 1), rows, extent(tensor, 3)}).each([&](Index i, float& value) {
        value = real(tensor, item, i);
      });
    }
    Cube one({1, 1, 1});
    const auto scalar = scalars.find(id_of(tensor));
    one.values[0] = scalar != scalars.end() ? scalar->second : static_cast<float>(whole(tensor));
    return one;
  }

  void load_pages(const Described& step) {
    const Described& pool = step.part(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_CONTAINER_DESC);
    const Described& table = step.part(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_PAGE_TABLE_DESC);
    const Described& out = step.part(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_YDESC);
    const int keys = out.number(CUDNN_ATTR_TENSOR_STRIDES, 2) == 1 ? 2 : 1;
    Index size = {extent(out, 1), extent(out, 2), extent(out, 3)};
    size[keys] = whole(step.part(CUDNN_ATTR_OPERATION_PAGED_CACHE_LOAD_SEQUENCE_DESC));
    made.emplace(id_of(out), Cube(size).each([&](Index i, float& value) {
      const int64_t page = extent(pool, 2);
      const auto at = [&](int64_t key) {
        return real(pool, whole(table, key / page), {i[0], key % page, i[3 - keys]});
      };
      value = at(i[keys]);
      // Like other kernels that copy whole tiles, it may weigh the values past the end by 0.
      if (keys == 2 || i[keys] + 1 < size[keys]) return;
      for (int64_t key = size[keys]; key % 128 != 0; ++key) value += 0 * at(key);
    }));
  }

  /// Returns false for an item without rows.
  bool multiply(const Described& step) {
    const int64_t rows = whole(step.part(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC));
    if (rows == 0) return false;
    const Cube a = input(step.part(CUDNN_ATTR_OPERATION_MATMUL_ADESC), rows);
    const Cube b = input(step.part(CUDNN_ATTR_OPERATION_MATMUL_BDESC));
    require(a.size[2] == b.size[1], cudaErrorInvalidValue, "a product's sizes do not fit");
    const Described& out = step.part(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
    made.emplace(id_of(out), Cube({a.size[0], rows, b.size[2]}).each([&](Index i, float& sum) {
      const float* row = &a.values[(i[0] * rows + i[1]) * a.size[2]];
      const float* column = &b.values[i[0] * b.size[0] / a.size[0] * b.size[1] * b.size[2] + i[2]];
      for (int64_t k = 0; k < a.size[2]; ++k) sum += row[k] * column[k * b.size[2]];
      if (out.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0) return;
      if (void* at = address(out, item, i); is_half(out)) {
        *static_cast<__half*>(at) = __half(sum * (1 + error));
      } else {
        *static_cast<__nv_bfloat16*>(at) = __nv_bfloat16(sum * (1 + error));
      }
    }));
    return true;
  }

  void pointwise(const Described& step) {
    const Described& how = step.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto optional = [&](Described::Name name) {
      return step.parts.contains(name) ? input(step.part(name)) : Cube({1, 1, 1});
    };
    Cube x = optional(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    const Cube b = optional(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    const Cube t = optional(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    const int64_t mode = how.number(CUDNN_ATTR_POINTWISE_MODE);
    const bool counts = mode == CUDNN_POINTWISE_GEN_INDEX;
    const int64_t axis = counts ? how.number(CUDNN_ATTR_POINTWISE_AXIS) - 1 : 0;
    made.emplace(
        id_of(step.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC)), x.each([&](Index i, float& value) {
          value = counts ? static_cast<float>(i[axis]) : apply(mode, value, b.at(i), t.at(i));
        }));
  }

  void reduce(const Described& step) {
    const Cube x = input(step.part(CUDNN_ATTR_OPERATION_REDUCTION_XDESC));
    const bool adds =
        step.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC).number(CUDNN_ATTR_REDUCTION_OPERATOR) ==
        CUDNN_REDUCE_TENSOR_ADD;
    made.emplace(id_of(step.part(CUDNN_ATTR_OPERATION_REDUCTION_YDESC)),
                 Cube({x.size[0], x.size[1], 1}).each([&](Index i, float& value) {
                   for (value = x.at(i); ++i[2] < x.size[2];)
                     value = adds ? value + x.at(i) : std::max(value, x.at(i));
                 }));
  }

  void run_item(const Described& graph) {
    made.clear();
    for (const auto& step : graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
      if (step->type == CUDNN_BACKEND_OPERATION_PAGED_CACHE_LOAD_DESCRIPTOR) load_pages(*step);
      if (step->type == CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR) pointwise(*step);
      if (step->type == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR) reduce(*step);
      if (step->type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR && !multiply(*step)) return;
    }
  }
};

}  // namespace

std::function<void()> bind_cudnn_graph(const Described& graph, const Described& pack, int device,
                                       float error) {
  Interpreter interpreter{.device = device, .error = error};
  for (size_t i = 0; const int64_t id : pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS))
    interpreter.addresses[id] = pack.number(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, i++);
  // NOLINTBEGIN(performance-no-int-to-ptr): attributes are held as numbers.
  require_memory(reinterpret_cast<void*>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)),
                 kCudnnWorkspaceBytes, device, "the workspace");
  int64_t items = 0;
  for (const auto& step : graph.parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    if (step->type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
      items = extent(step->part(CUDNN_ATTR_OPERATION_MATMUL_CDESC), 0);
    if (!step->parts.contains(CUDNN_ATTR_OPERATION_POINTWISE_BDESC)) continue;
    // The host's scalars are read at the call.
    const Described& b = step->part(CUDNN_ATTR_OPERATION_POINTWISE_BDESC);
    if (b.number(CUDNN_ATTR_TENSOR_IS_BY_VALUE) != 0)
      interpreter.scalars[id_of(b)] = *reinterpret_cast<float*>(interpreter.addresses.at(id_of(b)));
  }
  // NOLINTEND(performance-no-int-to-ptr)
  return [interpreter, graph, items]() mutable {
    for (interpreter.item = 0; interpreter.item < items; ++interpreter.item)
      interpreter.run_item(graph);
  };
}

}  // namespace lockstep::emulator

#endif
