// cuDNN's graph API: its descriptors. See cudnn_interpreter.cc for what a graph computes.

#include "kernels/cuda/cudnn/headers.h"
#include "tests/cuda_emulator/libraries/optional.h"

#ifdef LOCKSTEP_HAS_CUDNN

#include <map>
#include <memory>
#include <type_traits>

#include "tests/cuda_emulator/device/planted.h"
#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/cudnn_interpreter.h"
#include "tests/cuda_emulator/libraries/entry.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {
namespace {

using Descriptors = Handles<void*, Described, CUDNN_STATUS_BAD_PARAM>;
using Contexts = Handles<cudnnHandle_t, cudaStream_t, CUDNN_STATUS_BAD_PARAM>;

template <typename Body>
cudnnStatus_t call(Body body, std::source_location site = std::source_location::current()) {
  return library_call(site, CUDNN_STATUS_EXECUTION_FAILED, body);
}

int64_t number_at(const void* values, cudnnBackendAttributeType_t type, int64_t index) {
  if (type == CUDNN_TYPE_BOOLEAN) return static_cast<const bool*>(values)[index];
  const bool wide =
      type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  return wide ? static_cast<const int64_t*>(values)[index]
              : static_cast<const int32_t*>(values)[index];
}

cudnnStatus_t create_context(cudnnHandle_t* handle) {
  return call([&] { *handle = Contexts::add(std::make_shared<cudaStream_t>()); });
}

cudnnStatus_t destroy_context(cudnnHandle_t handle) {
  return call([&] { Contexts::remove(handle); });
}

cudnnStatus_t set_stream(cudnnHandle_t handle, cudaStream_t stream) {
  return call([&] { *Contexts::get(handle) = stream; });
}

cudnnStatus_t create(cudnnBackendDescriptorType_t type, void** descriptor) {
  return call([&] { *descriptor = Descriptors::add(std::make_shared<Described>(type)); });
}

cudnnStatus_t destroy(void* descriptor) {
  return call([&] { Descriptors::remove(descriptor); });
}

cudnnStatus_t set(void* descriptor, cudnnBackendAttributeName_t name,
                  cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  return call([&] {
    const auto own = Descriptors::get(descriptor);
    require(!own->finished, CUDNN_STATUS_BAD_PARAM, "the descriptor is finalised");
    for (int64_t i = 0; i < count; ++i) {
      if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        own->numbers[name].push_back(number_at(values, type, i));
        continue;
      }
      const auto part = Descriptors::get(static_cast<void* const*>(values)[i]);
      require(part->finished, CUDNN_STATUS_BAD_PARAM, "its part is not finalised");
      own->parts[name].push_back(part);
    }
  });
}

cudnnStatus_t finalize(void* descriptor) {
  return call([&] { Descriptors::get(descriptor)->finished = true; });
}

cudnnStatus_t get(void* descriptor, cudnnBackendAttributeName_t name,
                  cudnnBackendAttributeType_t /*type*/, int64_t /*most*/, int64_t* count,
                  void* values) {
  return call([&] {
    *count = 1;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
      *static_cast<int64_t*>(values) = kCudnnWorkspaceBytes;
      return;
    }
    require(name == CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_STATUS_BAD_PARAM, "it is not emulated");
    *Descriptors::get(*static_cast<void**>(values)) = *Descriptors::get(descriptor);
  });
}

cudnnStatus_t execute(cudnnHandle_t handle, void* plan, void* pack) {
  return call([&] {
    const auto queue = Queue::on_current_device(*Contexts::get(handle));
    const Described& graph = Descriptors::get(plan)
                                 ->part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                 .part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    const auto work = [&](float error) {
      return bind_cudnn_graph(graph, *Descriptors::get(pack), queue->device().ordinal(), error);
    };
    queue->submit(
        {with_planted_fault("cudnnBackendExecute", queue->device(), work(0), work(0.2F))});
  });
}

size_t version() { return cudnn_version(); }
const char* error_text(cudnnStatus_t /*status*/) { return "refused by the emulator"; }
void last_error(char* /*message*/, size_t /*room*/) {}

template <typename Function>
void* address_of(std::type_identity_t<Function>* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

#define STAND_IN(real, function) {#real, address_of<decltype(real)>(function)}

void* find_in_cudnn(std::string_view name) {
  static const std::map<std::string_view, void*> functions = {
      STAND_IN(cudnnGetVersion, version),
      STAND_IN(cudnnGetErrorString, error_text),
      STAND_IN(cudnnGetLastErrorString, last_error),
      STAND_IN(cudnnCreate, create_context),
      STAND_IN(cudnnDestroy, destroy_context),
      STAND_IN(cudnnSetStream, set_stream),
      STAND_IN(cudnnBackendCreateDescriptor, create),
      STAND_IN(cudnnBackendDestroyDescriptor, destroy),
      STAND_IN(cudnnBackendSetAttribute, set),
      STAND_IN(cudnnBackendGetAttribute, get),
      STAND_IN(cudnnBackendFinalize, finalize),
      STAND_IN(cudnnBackendExecute, execute)};
  return cudnn_version() > 0 && functions.contains(name) ? functions.at(name) : nullptr;
}

}  // namespace lockstep::emulator

#else

void* lockstep::emulator::find_in_cudnn(std::string_view /*name*/) { return nullptr; }

#endif
