// The CUDA runtime: streams, events and graphs.

#include <cuda_runtime_api.h>

#include <chrono>
#include <mutex>

#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/entry.h"

namespace lockstep::emulator {
namespace {

constexpr float kMillisecondsInATick = 10;

/// A query lets the stream run, and gives it this long, so that polling costs little.
constexpr std::chrono::milliseconds kQueryPatience(20);

struct Event {
  Device& device;
  bool timed;
  std::mutex mutex;
  Milestone latest;
  int64_t time = 0;
  /// Its last record only marked a place in a graph.
  bool captured = false;
  uint64_t records = 0;
  uint64_t reached = 0;  ///< How many of them the device has passed.
};

struct DeviceGraph {
  Device& device;
  Graph operations;
};

struct Executable : DeviceGraph {};

using Events = Handles<cudaEvent_t, Event, cudaErrorInvalidResourceHandle>;
using Graphs = Handles<cudaGraph_t, DeviceGraph, cudaErrorInvalidValue>;
using Executables = Handles<cudaGraphExec_t, Executable, cudaErrorInvalidValue>;

Milestone latest_record(Event& event) {
  const std::lock_guard lock(event.mutex);
  require(!event.captured, cudaErrorCapturedEvent, "the event was last recorded under capture");
  return event.latest;
}

void record(cudaEvent_t handle, cudaStream_t stream, bool external) {
  const auto event = Events::get(handle);
  const auto queue = Queue::of(stream);
  require(&event->device == &queue->device(), cudaErrorInvalidResourceHandle,
          "the event is on device {}, and the stream on device {}", event->device.ordinal(),
          queue->device().ordinal());
  require(!external || queue->capturing(), cudaErrorIllegalState,
          "cudaEventRecordExternal needs a stream that is being captured");
  if (queue->capturing() && !external) {
    const std::lock_guard lock(event->mutex);
    event->captured = true;
    return;
  }
  queue->submit({.run =
                     [event] {
                       const std::lock_guard lock(event->mutex);
                       event->time = event->device.tick();
                       ++event->reached;
                       trace_work(event->device.ordinal(), "event", 0);
                     },
                 .on_queued =
                     [event](const Milestone& milestone) {
                       const std::lock_guard lock(event->mutex);
                       event->latest = milestone;
                       event->captured = false;
                       ++event->records;
                     }});
}

int64_t time_of(Event& event) {
  require(event.timed, cudaErrorInvalidResourceHandle, "the event has timing disabled");
  require(latest_record(event).stream != nullptr, cudaErrorInvalidResourceHandle,
          "the event has not been recorded");
  const std::lock_guard lock(event.mutex);
  require(event.reached == event.records, cudaErrorNotReady, "");
  return event.time;
}

void finish(const Milestone& milestone, const Device& device) {
  milestone.wait();
  device.throw_if_faulted();
}

void query(const Milestone& milestone, const Device& device) {
  require(milestone.wait_for(kQueryPatience), cudaErrorNotReady, "");
  device.throw_if_faulted();
}

}  // namespace
}  // namespace lockstep::emulator

using namespace lockstep::emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return runtime_call([&] {
    require(flags <= cudaStreamNonBlocking, cudaErrorInvalidValue, "unknown flags {}", flags);
    *stream = StreamHandles::add(
        std::make_shared<Queue>(Device::current().make_stream(flags == cudaStreamDefault)));
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return runtime_call([&] { StreamHandles::remove(stream)->close(); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call([&] {
    const auto queue = Queue::of(stream);
    Queue::refuse_unsafe_call();
    finish(queue->end(), queue->device());
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call([&] {
    const auto queue = Queue::of(stream);
    Queue::refuse_unsafe_call();
    query(queue->end(), queue->device());
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return runtime_call([&] {
    require(flags == 0, cudaErrorInvalidValue, "the flags {} are not emulated", flags);
    const auto queue = Queue::of(stream);
    queue->refuse_under_capture("in the emulator, waiting for an event");
    queue->submit({[milestone = latest_record(*Events::get(event))] { milestone.wait(); }});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return runtime_call([&] {
    require((flags & ~(cudaEventBlockingSync | cudaEventDisableTiming)) == 0, cudaErrorInvalidValue,
            "the flags {} are not emulated", flags);
    const bool timed = (flags & cudaEventDisableTiming) == 0;
    *event = Events::add(std::make_shared<Event>(Device::current(), timed));
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return runtime_call([&] { Events::remove(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return runtime_call([&] { record(event, stream, false); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return runtime_call([&] {
    require(flags <= cudaEventRecordExternal, cudaErrorInvalidValue, "unknown flags {}", flags);
    record(event, stream, flags == cudaEventRecordExternal);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return runtime_call([&] {
    const auto known = Events::get(event);
    Queue::refuse_unsafe_call();
    finish(latest_record(*known), known->device);
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return runtime_call([&] {
    const auto known = Events::get(event);
    Queue::refuse_unsafe_call();
    query(latest_record(*known), known->device);
  });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return runtime_call([&] {
    const auto elapsed = time_of(*Events::get(end)) - time_of(*Events::get(start));
    *milliseconds = kMillisecondsInATick * static_cast<float>(elapsed);
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return runtime_call([&] { Queue::of(stream)->begin_capture(mode); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return runtime_call([&] { *mode = Queue::exchange_thread_mode(*mode); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return runtime_call([&] { *status = Queue::of(stream)->capture_status(); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return runtime_call([&] {
    *graph = nullptr;
    const auto queue = Queue::of(stream);
    *graph = Graphs::add(std::make_shared<DeviceGraph>(queue->device(), queue->end_capture()));
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return runtime_call([&] { Graphs::remove(graph); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return runtime_call([&] {
    require(flags == 0, cudaErrorInvalidValue, "the flags {} are not emulated", flags);
    *executable = Executables::add(std::make_shared<Executable>(*Graphs::get(graph)));
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return runtime_call([&] { Executables::remove(executable); });
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call([&] {
    Executables::get(executable);
    Queue::of(stream)->refuse_under_capture("uploading a graph");
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return runtime_call([&] {
    const auto graph = Executables::get(executable);
    const auto queue = Queue::of(stream);
    queue->refuse_under_capture("launching a graph");
    require(&graph->device == &queue->device(), cudaErrorInvalidValue,
            "the graph was captured on device {}, and the stream is on device {}",
            graph->device.ordinal(), queue->device().ordinal());
    const int device = graph->device.ordinal();
    if (tracing()) queue->submit({[device] { trace_work(device, "graph", 0); }});
    for (const Operation& operation : graph->operations) queue->submit(operation);
    if (tracing()) queue->submit({[device] { trace_work(device, "end of graph", 0); }});
  });
}
