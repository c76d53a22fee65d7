#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/context.h>
#include <gloo/gather.h>
#include <gloo/math.h>

#include <utility>

#include "core/dtype.h"
#include "core/fail.h"
#include "parallel/transport/backoff.h"
#include "parallel/transport/gloo/network.h"

namespace lockstep {
namespace {

/// What Gloo's collectives work on. It counts ranks as its channel does, and waits in the same way.
class ChannelBuffer final : public GlooBuffer {
 public:
  ChannelBuffer(const Channel& channel, void* data, size_t bytes)
      : GlooBuffer(channel.network.pairs(), data, bytes), channel_(channel) {}

  using GlooBuffer::recv;
  void send(int place, uint64_t slot, size_t offset, size_t bytes) override {
    start(Way::out, channel_.ranks[place], slot, offset, bytes);
  }
  void recv(int place, uint64_t slot, size_t offset, size_t bytes) override {
    start(Way::in, channel_.ranks[place], slot, offset, bytes);
  }

  bool waitSend(int* /*place*/, std::chrono::milliseconds /*timeout*/) override {
    channel_.await(*this, Way::out);
    return true;
  }
  bool waitRecv(int* /*place*/, std::chrono::milliseconds /*timeout*/) override {
    channel_.await(*this, Way::in);
    return true;
  }

 private:
  const Channel& channel_;
};

class ChannelTransport final : public gloo::transport::Context {
 public:
  explicit ChannelTransport(const Channel& channel)
      : Context(channel.place(), static_cast<int>(channel.ranks.size())), channel_(channel) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int place) override {
    return channel_.network.pairs()->getPair(channel_.ranks[place]);
  }
  std::unique_ptr<gloo::transport::Pair>& createPair(int place) override { return getPair(place); }
  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* data,
                                                                      size_t bytes) override {
    return std::make_unique<ChannelBuffer>(channel_, data, bytes);
  }

 private:
  const Channel& channel_;
};

struct ChannelContext final : gloo::Context {
  explicit ChannelContext(const Channel& channel)
      : Context(channel.place(), static_cast<int>(channel.ranks.size())) {
    transportContext_ = std::make_shared<ChannelTransport>(channel);
  }
};

class GlooCommunicator final : public Communicator {
 public:
  explicit GlooCommunicator(Channel channel)
      : channel_(std::move(channel)), context_(std::make_shared<ChannelContext>(channel_)) {}

  int rank() const override { return context_->rank; }
  int size() const override { return context_->size; }
  double seconds() const override { return seconds_; }

  void all_reduce(void* data, size_t count, DType type) override {
    if (type != DType::float64) fail("ranks on the host sum float64, not {}", name_of(type));
    if (count == 0) return;
    const Stopwatch stopwatch(seconds_);
    gloo::AllreduceOptions options(context_);
    options.setTag(channel_.tag);
    // Its rounds grow with the logarithm of the ranks, and a ring's with their number.
    options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
    options.setOutput(static_cast<double*>(data), count);
    options.setReduceFunction([](void* sum, const void* left, const void* right, size_t length) {
      gloo::sum<double>(sum, left, right, length);
    });
    gloo::allreduce(options);
  }

  void gather(const void* from, void* to, size_t bytes) override {
    if (bytes == 0) return;
    const Stopwatch stopwatch(seconds_);
    gloo::GatherOptions options(context_);
    options.setTag(channel_.tag);
    options.setRoot(0);
    // Gloo only reads it.
    options.setInput(static_cast<char*>(const_cast<void*>(from)), bytes);
    if (rank() == 0) options.setOutput(static_cast<char*>(to), bytes * size());
    gloo::gather(options);
  }

  void broadcast(void* data, size_t bytes) override {
    if (bytes == 0 || size() == 1) return;
    const Stopwatch stopwatch(seconds_);
    gloo::BroadcastOptions options(context_);
    options.setTag(channel_.tag);
    options.setRoot(0);
    options.setOutput(static_cast<char*>(data), bytes);
    gloo::broadcast(options);
  }

  void check() override { channel_.network.check(channel_.ranks); }
  void abort(const std::string& reason) noexcept override { channel_.network.abort(reason); }

 private:
  Channel channel_;
  std::shared_ptr<gloo::Context> context_;
  double seconds_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> make_gloo_communicator(Channel channel) {
  return std::make_unique<GlooCommunicator>(std::move(channel));
}

}  // namespace lockstep
