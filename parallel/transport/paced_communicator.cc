#include "parallel/transport/paced_communicator.h"

#include <utility>

namespace lockstep {
namespace {

class PacedCommunicator final : public Communicator {
 public:
  PacedCommunicator(std::unique_ptr<Communicator> device, Communicator& host)
      : device_(std::move(device)), host_(host) {}

  int rank() const override { return device_->rank(); }
  int size() const override { return device_->size(); }
  double seconds() const override { return device_->seconds(); }
  void check() override { device_->check(); }
  void abort(const std::string& reason) noexcept override { device_->abort(reason); }

  void all_reduce(void* data, size_t count, DType type) override {
    launch([&] { device_->all_reduce(data, count, type); });
  }

  void gather(const void* from, void* to, size_t bytes) override {
    launch([&] { device_->gather(from, to, bytes); });
  }

  void broadcast(void* data, size_t bytes) override {
    launch([&] { device_->broadcast(data, bytes); });
  }

 private:
  /// The ranks meet before and after it.
  void launch(const auto& collective) {
    double nothing = 0;
    host_.all_reduce(&nothing, 1, DType::float64);
    collective();
    host_.all_reduce(&nothing, 1, DType::float64);
  }

  std::unique_ptr<Communicator> device_;
  Communicator& host_;
};

}  // namespace

std::unique_ptr<Communicator> make_paced_communicator(std::unique_ptr<Communicator> device,
                                                      Communicator& host) {
  return std::make_unique<PacedCommunicator>(std::move(device), host);
}

}  // namespace lockstep
