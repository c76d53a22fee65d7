// NCCL, for communicators with one device each.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstring>

#include "tests/cuda_emulator/device/memory.h"
#include "tests/cuda_emulator/device/planted.h"
#include "tests/cuda_emulator/device/queue.h"
#include "tests/cuda_emulator/libraries/entry.h"
#include "tests/cuda_emulator/libraries/link.h"
#include "tests/cuda_emulator/libraries/optional.h"
#include "tests/cuda_emulator/settings.h"

namespace lockstep::emulator {
namespace {

/// A non-blocking one does the work of a call only once it has been asked about it twice, so a
/// caller that does not wait for the answer fails on every run.
struct Communicator {
  std::shared_ptr<Link> link;
  bool blocking = true;
  std::function<bool()> pending;  ///< Says whether it is done.
  int polls = 0;
  AddressRange window;
  ncclResult_t failure = ncclSuccess;  ///< Of a call, after which it can only be aborted.

  ncclResult_t state() const {
    if (failure != ncclSuccess) return failure;
    return pending ? ncclInProgress : link->error();
  }

  void advance() {
    try {
      if (pending()) pending = nullptr;
    } catch (const std::exception& error) {
      report("NCCL", error.what());
      const auto* own = dynamic_cast<const Failure<ncclResult_t>*>(&error);
      failure = own != nullptr ? own->status() : ncclUnhandledCudaError;
      pending = nullptr;
    }
  }

  void begin(std::function<bool()> work) {
    require(!pending, ncclInvalidArgument, "the last call is still in progress");
    require(state() == ncclSuccess, state(), "");
    pending = std::move(work);
    polls = 0;
    if (blocking) advance();
    outcome = state();
  }

  /// What the call that this thread is in returns, unless it throws.
  static inline thread_local ncclResult_t outcome = ncclSuccess;
};

using Communicators = Handles<ncclComm_t, Communicator, ncclInvalidArgument>;

/// The sends and receives since `ncclGroupStart`, which make progress together.
struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
};

thread_local Group group;

template <typename Body>
ncclResult_t call(Body body, std::source_location site = std::source_location::current()) {
  Communicator::outcome = ncclSuccess;
  const ncclResult_t status = library_call(site, ncclUnhandledCudaError, body);
  return status != ncclSuccess ? status : Communicator::outcome;
}

/// Rounds at each step, as a ring does.
template <typename T, typename Wide = T>
void add_to(std::span<std::byte> sums, const std::byte* terms) {
  auto* sum = reinterpret_cast<T*>(sums.data());
  const auto* term = reinterpret_cast<const T*>(terms);
  for (size_t i = 0; i < sums.size() / sizeof(T); ++i) {
    sum[i] = static_cast<T>(static_cast<Wide>(sum[i]) + static_cast<Wide>(term[i]));
  }
}

struct Element {
  size_t bytes;
  void (*add_to)(std::span<std::byte>, const std::byte*);
};

Element element_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return {1, add_to<uint8_t>};
    case ncclInt32:
      return {4, add_to<uint32_t>};
    case ncclInt64:
      return {8, add_to<uint64_t>};
    case ncclFloat16:
      return {2, add_to<__half, float>};
    case ncclBfloat16:
      return {2, add_to<__nv_bfloat16, float>};
    case ncclFloat32:
      return {4, add_to<float>};
    case ncclFloat64:
      return {8, add_to<double>};
    default:
      refuse(ncclInvalidArgument, "type {} is not emulated", static_cast<int>(type));
  }
}

std::span<std::byte> buffer(const Link& link, const void* data, const Envelope& envelope) {
  const size_t element = element_of(envelope.type).bytes;
  require_memory(data, envelope.count * element, link.device().ordinal(), "a buffer");
  require(reinterpret_cast<uintptr_t>(data) % element == 0, ncclInvalidArgument,
          "the buffer {} is misaligned for its type", data);
  return {static_cast<std::byte*>(const_cast<void*>(data)), envelope.count * element};
}

/// Queues the transfers, and then `finish` if they were not aborted.
void queue_transfers(const std::shared_ptr<Link>& link, Queue& queue,
                     std::vector<Transfer> transfers, const std::function<void()>& finish) {
  const bool captured = queue.capturing();
  std::vector<int> peers;
  peers.reserve(transfers.size());
  for (Transfer& transfer : transfers) {
    transfer.envelope.captured = captured;
    peers.push_back(transfer.peer);
  }
  const auto run = [=] {
    require(!captured || !link->shares_process(), cudaErrorLaunchFailure,
            "a graph with a collective can deadlock where one process has several of its GPUs");
    size_t bytes = 0;
    for (const Transfer& transfer : transfers) {
      require_live(transfer.data.data(), transfer.data.size());
      bytes += transfer.data.size();
    }
    trace_work(link->device().ordinal(), "collective", bytes);
    if (link->exchange(transfers)) finish();
  };
  queue.submit({.run = run, .on_queued = [=, hold = link->hold()](const Milestone& done) {
                  link->expect(done, peers);
                }});
}

void submit(
    ncclComm_t comm, cudaStream_t stream, const std::vector<Transfer>& transfers,
    const std::function<void()>& finish = [] {}) {
  const auto communicator = Communicators::get(comm);
  const auto link = communicator->link;
  const auto queue = Queue::of(stream);
  require(&queue->device() == &link->device(), ncclInvalidArgument,
          "the stream is on device {}, and the communicator on device {}",
          queue->device().ordinal(), link->device().ordinal());
  communicator->begin([=] {
    queue_transfers(link, *queue, transfers, finish);
    return true;
  });
}

std::shared_ptr<Link> link_for_collective(ncclComm_t comm) {
  require(group.depth == 0, ncclInvalidUsage, "a collective inside a group is not emulated");
  return Communicators::get(comm)->link;
}

void add_to_group(ncclComm_t comm, cudaStream_t stream, Transfer transfer, const void* data) {
  const auto link = Communicators::get(comm)->link;
  require(transfer.peer >= 0 && transfer.peer < link->size() && transfer.peer != link->rank(),
          ncclInvalidArgument, "rank {} of {} has no peer {}", link->rank(), link->size(),
          transfer.peer);
  transfer.data = buffer(*link, data, transfer.envelope);
  if (transfer.data.empty()) return;
  if (group.depth == 0) {
    submit(comm, stream, {transfer});
    // As some releases do, though the work is not yet queued.
    if (Communicator::outcome == ncclInProgress) Communicator::outcome = ncclSuccess;
    return;
  }
  require(group.transfers.empty() || (group.comm == comm && group.stream == stream),
          ncclInvalidUsage, "a group of several communicators or streams is not emulated");
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(transfer);
}

void join(ncclComm_t* comm, int size, const ncclUniqueId& id, int rank, bool blocking) {
  Queue::refuse_unsafe_call();
  Device::current().make_current();
  const auto link = std::make_shared<Link>(id, rank, size);
  if (blocking) link->wait_for_peers();
  const auto communicator = std::make_shared<Communicator>(link, blocking);
  *comm = Communicators::add(communicator);
  communicator->begin([link] { return link->has_joined(); });
}

ncclResult_t allocate_for_window(void** data, size_t bytes) {
  return cudaMalloc(data, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t free_window(void* data) {
  return cudaFree(data) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t register_window(ncclComm_t comm, void* data, size_t bytes, void** window, int flags) {
  return call([&] {
    Queue::refuse_unsafe_call();
    const auto own = Communicators::get(comm);
    require(flags == 1 && bytes % 4096 == 0 && own->window.size == 0, ncclInvalidArgument,
            "only one symmetric window of whole pages is emulated");
    require_memory(data, bytes, own->link->device().ordinal(), "the window");
    own->begin([communicator = own.get(), data, bytes, window] {
      communicator->window = {data, bytes};
      *window = data;
      return true;
    });
    Communicator::outcome = ncclSuccess;  // As in NCCL 2.28, though it is still in progress.
  });
}

ncclResult_t deregister_window(ncclComm_t comm, void* window) {
  return call([&] {
    AddressRange& own = Communicators::get(comm)->window;
    require(own.start == window, ncclInvalidArgument, "that is not this communicator's window");
    own = {};
  });
}

}  // namespace

void* find_in_nccl(std::string_view name) {
  if (name == "ncclMemAlloc") return reinterpret_cast<void*>(allocate_for_window);
  if (name == "ncclMemFree") return reinterpret_cast<void*>(free_window);
  if (name == "ncclCommWindowRegister") return reinterpret_cast<void*>(register_window);
  return name == "ncclCommWindowDeregister" ? reinterpret_cast<void*>(deregister_window) : nullptr;
}

}  // namespace lockstep::emulator

using namespace lockstep::emulator;

ncclResult_t ncclGetVersion(int* version) {
  return call([&] { *version = static_cast<int>(nccl_version().value_or(NCCL_VERSION_CODE)); });
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclSuccess) return "no error";
  if (result == ncclSystemError) return "a system call failed";
  if (result == ncclUnhandledCudaError) return "a CUDA call failed";
  return result == ncclRemoteError ? "the link to a peer broke" : "refused by the emulator";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return call([&] { *id = Link::make_id(); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return call([&] { join(comm, size, id, rank, true); });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return call([&] {
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    require(config->magic == fresh.magic, ncclInvalidArgument, "the config was not initialised");
    join(comm, size, id, rank, config->blocking != 0);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  return call([&] {
    const auto communicator = Communicators::get(comm);
    if (communicator->pending && communicator->polls++ > 0) communicator->advance();
    *error = communicator->state();
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return call([&] {
    const auto link = Communicators::remove(comm)->link;
    link->abort();
    link->wait_for_holds();
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return call([&] {
    require(!Communicators::get(comm)->pending, ncclInvalidArgument,
            "a call is still in progress, so the communicator can only be aborted");
    const auto link = Communicators::remove(comm)->link;
    link->drain();
    link->wait_for_holds();
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return call([&] {
    require(operation == ncclSum, ncclInvalidArgument, "only sums are emulated");
    const auto link = link_for_collective(comm);
    const Envelope envelope = {Envelope::Call::all_reduce, type, count};
    const auto own = buffer(*link, from, envelope);
    const auto sums = buffer(*link, to, envelope);
    if (count == 0) return;
    // As in a ring, each piece's sum starts at another rank. So all ranks get the same bits, but
    // those depend on the count, and on an element's place.
    const size_t bytes = own.size();
    const auto terms = std::make_shared<std::vector<std::byte>>(bytes * link->size());
    const auto term = [=](int rank) { return std::span(*terms).subspan(rank * bytes, bytes); };
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < link->size(); ++peer) {
      if (peer == link->rank()) continue;
      transfers.push_back({peer, true, envelope, own});
      transfers.push_back({peer, false, envelope, term(peer)});
    }
    const auto add_up = [=, rank = link->rank(), size = link->size()] {
      std::memcpy(term(rank).data(), own.data(), bytes);
      const Element element = element_of(type);
      for (int first = 0; first < size; ++first) {
        const size_t start = count * first / size * element.bytes;
        const auto piece = sums.first(count * (first + 1) / size * element.bytes).subspan(start);
        std::memcpy(piece.data(), term(first).data() + start, piece.size());
        for (int step = 1; step < size; ++step) {
          element.add_to(piece, term((first + step) % size).data() + start);
        }
      }
    };
    const bool symmetric = Communicators::get(comm)->window.contains(to);
    submit(comm, stream, transfers,
           with_planted_fault(symmetric ? "window" : "ncclAllReduce", link->device(), add_up));
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return call([&] {
    const auto link = link_for_collective(comm);
    require(root >= 0 && root < link->size(), ncclInvalidArgument, "there is no rank {}", root);
    require(from == to, ncclInvalidArgument, "only a broadcast in place is emulated");
    const Envelope envelope = {Envelope::Call::broadcast, type, count};
    const auto data = buffer(*link, to, envelope);
    if (count == 0) return;
    const bool is_root = link->rank() == root;
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < link->size(); ++peer) {
      if ((peer == root) != is_root) transfers.push_back({peer, is_root, envelope, data});
    }
    submit(comm, stream, transfers);
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return call([&] {
    add_to_group(comm, stream, {peer, true, {Envelope::Call::send_or_receive, type, count}}, from);
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return call([&] {
    add_to_group(comm, stream, {peer, false, {Envelope::Call::send_or_receive, type, count}}, to);
  });
}

ncclResult_t ncclGroupStart() {
  return call([] { ++group.depth; });
}

ncclResult_t ncclGroupEnd() {
  return call([] {
    require(group.depth > 0, ncclInvalidUsage, "no group was started");
    if (--group.depth > 0) return;
    const Group ended = std::exchange(group, {});
    if (ended.comm != nullptr) submit(ended.comm, ended.stream, ended.transfers);
  });
}
