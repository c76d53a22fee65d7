#include <utility>

#include "parallel/transport/gloo/network.h"
#include "parallel/transport/host_region.h"
#include "parallel/world/gloo_lifeline.h"
#include "parallel/world/meeting/meeting.h"
#include "parallel/world/processes.h"

namespace lockstep {
namespace {

std::vector<int> every(int step, int first, int count) {
  std::vector<int> ranks(count);
  for (int index = 0; index < count; ++index) ranks[index] = first + index * step;
  return ranks;
}

class GlooProcesses final : public Processes {
 public:
  explicit GlooProcesses(const Meeting& meeting) : network_(meeting.rank, meet(meeting)) {}

  int rank() const override { return network_.rank(); }
  int size() const override { return network_.size(); }
  void abandon() override { network_.abort("an earlier engine of this job has failed"); }
  void check_thread_level(bool /*own_thread*/) const override {}

  std::unique_ptr<Communicator> connect(std::function<void()> poll) override {
    return connect_ranks(every(1, 0, size()), std::move(poll));
  }

  std::unique_ptr<Communicator> connect_stage(Mesh mesh, std::function<void()> poll) override {
    return connect_ranks(every(1, rank() - rank() % mesh.width, mesh.width), std::move(poll));
  }

  std::unique_ptr<Ring> connect_ring(Mesh mesh, std::function<void()> poll) override {
    Channel channel{
        .network = network_, .ranks = every(mesh.width, 0, mesh.stages), .poll = std::move(poll)};
    return mesh.leads(rank()) ? make_gloo_ring(std::move(channel)) : nullptr;
  }

  std::unique_ptr<Lifeline> connect_lifeline() override { return make_gloo_lifeline(network_); }

 private:
  std::unique_ptr<Communicator> connect_ranks(const std::vector<int>& ranks,
                                              std::function<void()> poll) {
    auto gloo = make_gloo_communicator({.network = network_, .ranks = ranks, .poll = poll});
    // No launcher ends the job if a rank dies before the watchdogs have started.
    return prefer_shared_memory(std::move(gloo), [this, ranks, poll = std::move(poll)] {
      poll();
      network_.check(ranks);
    });
  }

  Network network_;
};

}  // namespace

std::unique_ptr<Processes> meet_processes(const Meeting& meeting) {
  return std::make_unique<GlooProcesses>(meeting);
}

}  // namespace lockstep
