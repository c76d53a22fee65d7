// Has the real cuDNN compile our attention graph for a GPU that is only described to it.
// Usage: cudnn_plans DEVICE_JSON float16|bfloat16 QUERY_HEADS KV_HEADS HEAD_DIM BLOCK_SIZE
// It is linked with --wrap=dlsym, so that a description takes the place of the library's handle.

#include <cstdio>
#include <string_view>

#include "kernels/cuda/attention/cudnn.cc"
#include "kernels/cuda/cudnn/graph.cc"

extern "C" void* __real_dlsym(void* library, const char* name);

namespace {

decltype(cudnnBackendSetAttribute)* real_set = nullptr;
cudnnBackendDescriptor_t device = nullptr;

cudnnStatus_t set(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                  cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  const auto set_device = [&](cudnnBackendAttributeName_t as) {
    return real_set(descriptor, as, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
  };
  if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE)
    return set_device(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
  if (name == CUDNN_ATTR_ENGINEHEUR_MODE) set_device(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
  return real_set(descriptor, name, type, count, values);
}

}  // namespace

extern "C" void* __wrap_dlsym(void* library, const char* name) {
  void* found = __real_dlsym(library, name);
  if (std::string_view(name) != "cudnnBackendSetAttribute") return found;
  real_set = reinterpret_cast<decltype(real_set)>(found);
  return reinterpret_cast<void*>(set);
}

int main(int /*argc*/, char** argv) try {
  using namespace lockstep;
  using namespace lockstep::cuda;
  const std::string_view json = argv[1];
  const cudnn::Descriptor described = cudnn::Draft(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
                                          .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                               CUDNN_TYPE_CHAR, std::ssize(json), json.data())
                                          .finish();
  device = described.get();

  const DType type = std::string_view(argv[2]) == "float16" ? DType::float16 : DType::bfloat16;
  const int heads = std::stoi(argv[3]);
  const int kv_heads = std::stoi(argv[4]);
  const int head_dim = std::stoi(argv[5]);
  const int block_size = std::stoi(argv[6]);
  const int64_t run = int64_t{block_size} * head_dim;
  const PagedTensor pool{nullptr, 2 * run * kv_heads, head_dim, 2 * run};
  cudnn::Graph graph = make_graph(
      problem_of({.query = {nullptr, type, 0, (heads + 2 * kv_heads) * head_dim, head_dim},
                  .cache = {pool, pool, type, 20000, block_size},
                  .heads = {heads, kv_heads, heads / kv_heads, 0, head_dim},
                  .out = {nullptr, type, 0, heads * head_dim, head_dim}}));
  graph.compile({});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
