#include "parallel/transport/mpi_communicator.h"

#include <climits>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/dtype.h"
#include "parallel/transport/mpi_calls.h"

namespace lockstep {
namespace {

constexpr int kAbortTag = 1;
// Open MPI sends a message this short at once, without waiting for the receiver.
constexpr size_t kLongestReason = 1024;

int mpi_count(size_t count) {
  if (count > INT_MAX) {
    fail("a message of {} elements is more than MPI can send; lower --max-num-batched-tokens",
         count);
  }
  return static_cast<int>(count);
}

/// A collective cannot be cancelled, so MPI may use its memory long after we gave up on it: when a
/// stopped rank wakes. Hence MPI is given only this memory, which a failure leaves to it for good.
struct LentMemory {
  std::vector<std::byte> data;
  std::string failure;
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(MPI_Comm parent, std::function<void()> poll)
      : comm_(parent), poll_(std::move(poll)) {}
  ~MpiCommunicator() override {
    if (comm_.abandoned()) std::ignore = lent_.release();
  }

  int rank() const override { return comm_.rank(); }
  int size() const override { return comm_.size(); }
  double seconds() const override { return seconds_; }

  void all_reduce(void* data, size_t count, DType type) override {
    if (type != DType::float64) fail("ranks on the host sum float64, not {}", name_of(type));
    const size_t bytes = count * sizeof(double);
    run("MPI_Iallreduce", {data, bytes}, {data, bytes}, [&](void* lent, MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, lent, mpi_count(count), MPI_DOUBLE, MPI_SUM, comm_.get(),
                            request);
    });
  }

  void gather(const void* from, void* to, size_t bytes) override {
    const bool root = rank() == 0;
    const int count = mpi_count(bytes);
    run("MPI_Igather", {from, bytes}, {to, root ? bytes * size() : 0},
        [&](void* lent, MPI_Request* request) {
          return MPI_Igather(root ? MPI_IN_PLACE : lent, count, MPI_BYTE, root ? lent : nullptr,
                             count, MPI_BYTE, 0, comm_.get(), request);
        });
  }

  void broadcast(void* data, size_t bytes) override {
    const bool root = rank() == 0;
    run("MPI_Ibcast", {data, root ? bytes : 0}, {data, root ? 0 : bytes},
        [&](void* lent, MPI_Request* request) {
          return MPI_Ibcast(lent, mpi_count(bytes), MPI_BYTE, 0, comm_.get(), request);
        });
  }

  void check() override {
    require_usable();
    int arrived = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, kAbortTag, comm_.get(), &arrived, MPI_STATUS_IGNORE);
    if (!arrived) return;
    std::array<char, kLongestReason + 1> reason{};
    MPI_Recv(reason.data(), kLongestReason, MPI_CHAR, MPI_ANY_SOURCE, kAbortTag, comm_.get(),
             MPI_STATUS_IGNORE);
    give_up(reason.data());
    fail("{}", lent_->failure);
  }

  void abort(const std::string& reason) noexcept override {
    if (!lent_->failure.empty()) return;
    give_up(reason);
    if (finalised()) return;
    const std::string& text = lent_->failure;
    std::vector<MPI_Request> requests(size(), MPI_REQUEST_NULL);
    for (int other = 0; other < size(); ++other) {
      if (other == rank()) continue;
      MPI_Isend(text.data(), static_cast<int>(text.size()), MPI_CHAR, other, kAbortTag, comm_.get(),
                &requests[other]);
    }
    const auto sent = [&] {
      int done = 0;
      MPI_Testall(size(), requests.data(), &done, MPI_STATUSES_IGNORE);
      return done != 0;
    };
    // One second is for a connection that has yet to be made; a dead rank never answers.
    nap_until(sent, [](double waited) { return waited < 1; });
  }

 private:
  template <typename T>
  struct Bytes {
    T* data;
    size_t size;
  };

  void give_up(const std::string& reason) {
    lent_->failure = reason.empty() ? "a rank gave up" : reason.substr(0, kLongestReason);
    comm_.abandon();
  }

  void require_usable() const {
    if (!lent_->failure.empty()) fail("{}", lent_->failure);
    if (comm_.abandoned()) fail("an earlier collective did not finish");
    if (finalised()) fail("MPI has been finalised; destroy engines before MPI_Finalize");
  }

  /// Runs a collective in place, in lent memory that starts with `in` and ends as `out`.
  template <typename Start>
  void run(const char* call, Bytes<const void> in, Bytes<void> out, Start start) {
    require_usable();
    const Stopwatch stopwatch(seconds_);
    std::vector<std::byte>& lent = lent_->data;
    lent.resize(std::max({lent.size(), in.size, out.size, size_t{1}}));
    if (in.size > 0) std::memcpy(lent.data(), in.data, in.size);
    MPI_Request request = MPI_REQUEST_NULL;
    const auto finished = [&] {
      int done = 0;
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), call);
      return done != 0;
    };
    try {
      check_mpi(start(lent.data(), &request), call);
      nap_until(finished, [this](double /*waited*/) {
        poll_();
        check();
        return true;
      });
    } catch (...) {
      comm_.abandon();
      throw;
    }
    if (out.size > 0) std::memcpy(out.data, lent.data(), out.size);
  }

  OwnComm comm_;
  std::function<void()> poll_;
  std::unique_ptr<LentMemory> lent_ = std::make_unique<LentMemory>();
  double seconds_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(MPI_Comm parent, std::function<void()> poll) {
  return std::make_unique<MpiCommunicator>(parent, std::move(poll));
}

}  // namespace lockstep
