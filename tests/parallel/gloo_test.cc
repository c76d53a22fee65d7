// The transport of a job without MPI, with threads in the place of its processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <latch>
#include <numeric>
#include <set>

#include "core/fail.h"
#include "parallel/world/meeting/deadline.h"
#include "parallel/world/meeting/meeting.h"
#include "parallel/world/processes.h"

namespace lockstep {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void run_job(int size, const std::function<void(Processes&)>& work) {
  setenv("LOCKSTEP_SHARED_MEMORY", "0", 1);
  const int port = Socket::listen({"127.0.0.1", 0}).local().port;
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      work(*meet_processes(
          {.rank = rank, .size = size, .host = "localhost", .port = port, .timeout = 120}));
    }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

std::vector<double> counting(size_t count, double first) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

TEST(Gloo, CollectivesOfAnySizeOnAnyRanks) {
  for (const int size : {2, 3, 4, 6, 7}) {
    run_job(size, [size](Processes& job) {
      const auto all = job.connect([] {});
      for (const size_t count : {0, 1, 2, 5, 9, 70001}) {
        std::vector<double> sums = counting(count, 2 * job.rank());
        all->all_reduce(sums.data(), count, DType::float64);
        std::vector<double> expected = counting(count, size - 1);
        for (double& value : expected) value *= size;
        EXPECT_EQ(sums, expected);

        std::vector<double> parts = counting(count, static_cast<double>(count) * job.rank());
        parts.resize(count * size);
        all->gather(parts.data(), parts.data(), count * sizeof(double));
        all->broadcast(parts.data(), parts.size() * sizeof(double));
        EXPECT_EQ(parts, counting(count * size, 0));
      }
    });
  }
}

TEST(Gloo, ARingsSendsNeverWaitAndStayInOrder) {
  const auto message = [](size_t size, int rank) {
    Message bytes(size);
    for (size_t i = 0; i < size; i += 1021) bytes[i] = static_cast<std::byte>(i / 1021 + rank);
    return bytes;
  };
  // A piece, and more than the receiver asks for ahead.
  static constexpr size_t kSizes[] = {0, 1, 1 << 18, (1 << 18) + 1, 9 << 20, 7};
  run_job(3, [&](Processes& job) {
    const auto all = job.connect([] {});
    const auto ring = job.connect_ring({.stages = 3}, [] {});
    for (const size_t size : kSizes) ring->send(message(size, job.rank()));
    double nothing = 0;
    all->all_reduce(&nothing, 1, DType::float64);
    for (const size_t size : kSizes)
      EXPECT_TRUE(ring->receive() == message(size, (job.rank() + 1) % 3));
    ring->flush();
  });
}

TEST(Gloo, OneRanksReasonEndsEveryWait) {
  std::latch connected(4);
  run_job(4, [&](Processes& job) {
    const auto all = job.connect([] {});
    const auto ring = job.connect_ring({.stages = 4}, [] {});
    connected.arrive_and_wait();
    if (job.rank() == 3) return all->abort("rank 3: out of memory");
    if (job.rank() == 2) {
      EXPECT_THAT([&] { ring->receive(); }, ThrowsMessage<Error>(HasSubstr("out of memory")));
    }
    std::vector<double> values(1 << 20);
    EXPECT_THAT([&] { all->all_reduce(values.data(), values.size(), DType::float64); },
                ThrowsMessage<Error>(HasSubstr("rank 3: out of memory")));
  });
}

/// The ports on which this process listens.
std::set<int> listening_ports() {
  std::set<int> ports;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(file.path().filename());
    int listens = 0;
    socklen_t size = sizeof(listens);
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    sockaddr_in address{};
    size = sizeof(address);
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
    if (listens) ports.insert(ntohs(address.sin_port));
  }
  return ports;
}

// Newer versions of Gloo keep a listener, which must be deaf.
TEST(Gloo, NoPortAnswersOnceAllHaveMet) {
  const std::set<int> inherited = listening_ports();
  run_job(2, [&](Processes& job) {
    const auto all = job.connect([] {});
    const auto answers = [&](int port) {
      return !inherited.contains(port) &&
             Deadline(0.3, {}).await(Socket::begin_connecting({"127.0.0.1", port}), POLLOUT);
    };
    EXPECT_TRUE(std::ranges::none_of(listening_ports(), answers));
    double nothing = 0;
    all->all_reduce(&nothing, 1, DType::float64);
  });
}

}  // namespace
}  // namespace lockstep
