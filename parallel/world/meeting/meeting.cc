// All ranks call on rank 0, which tells them when the last has come, and where each listens. Each
// then calls on those between rank 0 and itself.

#include "parallel/world/meeting/meeting.h"

#include <fmt/ranges.h>

#include <cstring>
#include <map>
#include <optional>
#include <sstream>

#include "core/descriptor.h"
#include "core/fail.h"
#include "parallel/world/meeting/handshake.h"

namespace lockstep {
namespace {

/// What rank 0 tells a rank that it has let in.
struct News {
  enum Kind : char {
    waiting,  ///< The text names those that are missing.
    refused,  ///< It says why, as it does for the next.
    given_up,
    complete,  ///< It has a line with each later rank's address and port.
  };
  Kind kind = waiting;
  std::string text;
};

bool tell(const Socket& socket, const News& news) {
  constexpr double kSecondsToTell = 5;
  const uint64_t size = 1 + news.text.size();
  std::string bytes(reinterpret_cast<const char*>(&size), sizeof(size));
  return Deadline(kSecondsToTell, {})
      .write(socket, bytes + static_cast<char>(news.kind) + news.text);
}

std::optional<News> hear(const Socket& socket, const Deadline& deadline) {
  constexpr uint64_t kLongest = 1 << 24;
  std::string bytes;
  uint64_t size = 0;
  if (!deadline.read(socket, bytes, sizeof(size))) return std::nullopt;
  std::memcpy(&size, bytes.data(), sizeof(size));
  if (size == 0 || size > kLongest || !deadline.read(socket, bytes, size)) return std::nullopt;
  return News{static_cast<News::Kind>(bytes[0]), bytes.substr(1)};
}

/// Such as "node 1 (rank 2, rank 3), node 2 (rank 4)".
std::string name_ranks(const Meeting& meeting, const std::vector<int>& ranks) {
  if (meeting.nodes.empty()) return fmt::format("rank {}", fmt::join(ranks, ", rank "));
  std::map<int, std::vector<int>> by_node;
  for (const int rank : ranks) by_node[meeting.nodes[rank]].push_back(rank);
  std::string text;
  for (const auto& [node, own] : by_node) {
    text += fmt::format("{}node {} (rank {})", text.empty() ? "" : ", ", node,
                        fmt::join(own, ", rank "));
  }
  return text;
}

Socket listen_on(const Meeting& meeting, int port) {
  const std::optional<Endpoint> given = parse_endpoint(meeting.host, port);
  Endpoint at{.port = port};
  if (meeting.is_local()) at.address = given ? given->address : "127.0.0.1";
  // An address that this host lacks may still lead to it, as a service's does.
  Socket socket = meeting.rank == 0 && given ? Socket::listen(*given) : Socket();
  if (!socket) socket = Socket::listen(at);
  if (!socket) {
    reject("cannot listen for the job's other ranks on port {}: {}; choose another --master-port",
           port, errno_text());
  }
  return socket;
}

/// The wait for all ranks, which says now and then who is missing.
class Wait {
 public:
  explicit Wait(const Meeting& meeting) : meeting_(meeting) {}
  Wait(const Wait&) = delete;

  const Deadline& deadline() const { return deadline_; }
  void set_missing(std::string missing) { missing_ = std::move(missing); }

  std::string failure() const {
    return fmt::format(
        "gave up after {} s of waiting for {}; start every node with the same address, port and "
        "token, or raise --distributed-timeout-seconds",
        meeting_.timeout, missing_);
  }

 private:
  void poll() {
    constexpr double kSecondsBetweenReminders = 60;
    if (meeting_.poll) meeting_.poll();
    if (deadline_.waited() < next_reminder_) return;
    next_reminder_ = deadline_.waited() + kSecondsBetweenReminders;
    meeting_.log.warn("still waiting for {}", missing_);
  }

  const Meeting& meeting_;
  Deadline deadline_{meeting_.timeout, [this] { poll(); }};
  std::string missing_;
  double next_reminder_ = 10;
};

/// Rank 0's part.
class Reception {
 public:
  explicit Reception(const Meeting& meeting)
      : meeting_(meeting),
        door_(listen_on(meeting, meeting.port), {meeting.token}),
        guests_(meeting.size) {}

  std::vector<Socket> run() {
    Wait wait(meeting_);
    meeting_.log.info("waiting on port {} for {}", meeting_.port, describe_missing());
    for (std::string missing; !(missing = describe_missing()).empty();) {
      wait.set_missing(missing);
      if (wait.deadline().passed()) {
        tell_all({News::given_up, wait.failure()});
        fail("{}", wait.failure());
      }
      if (std::exchange(changed_, false)) tell_all({News::waiting, missing});
      std::vector<pollfd> events = door_.events();
      wait.deadline().nap(events);
      drop_leavers();
      for (Guest& guest : door_.admit()) seat(std::move(guest));
    }
    std::string addresses;
    for (int rank = 1; rank < meeting_.size; ++rank) {
      const Guest& guest = guests_[rank];
      addresses += fmt::format("{} {}\n", guest.socket.remote().address, guest.claim.port);
    }
    tell_all({News::complete, addresses});
    std::vector<Socket> sockets;
    sockets.reserve(guests_.size());
    for (Guest& guest : guests_) sockets.push_back(std::move(guest.socket));
    return sockets;
  }

 private:
  std::string describe_missing() const {
    std::vector<int> unseen;
    std::vector<int> gone;
    for (int rank = 1; rank < meeting_.size; ++rank) {
      if (!guests_[rank].socket) (guests_[rank].claim.rank == rank ? gone : unseen).push_back(rank);
    }
    std::vector<std::string> parts;
    if (!unseen.empty()) parts.push_back(name_ranks(meeting_, unseen));
    if (!gone.empty()) parts.push_back(name_ranks(meeting_, gone) + ", which came and left");
    if (parts.empty()) return {};
    std::string missing = fmt::format("{}", fmt::join(parts, ", and "));
    if (!misfit_.empty()) return fmt::format("{} ({})", missing, misfit_);
    if (door_.refused().empty()) return missing;
    return fmt::format("{} (a caller from {} had another token)", missing, door_.refused());
  }

  void tell_all(const News& news) const {
    for (const Guest& guest : guests_) {
      if (guest.socket) tell(guest.socket, news);
    }
  }

  /// A rank that has gone may be started again.
  void drop_leavers() {
    for (Guest& guest : guests_) {
      std::string unasked;
      if (!guest.socket || guest.socket.read_up_to(unasked, 1)) continue;
      guest.socket = {};
      changed_ = true;
    }
  }

  void seat(Guest guest) {
    const Claim claim = guest.claim;
    changed_ = true;
    if (claim.size != meeting_.size || claim.rank < 1 || claim.rank >= meeting_.size) {
      misfit_ = fmt::format("rank {} at {} counts {} ranks in the job, but rank 0 counts {}",
                            claim.rank, guest.socket.remote().address, claim.size, meeting_.size);
      tell(guest.socket,
           {News::refused, misfit_ + "; give every node the same --nnodes, -tp and -pp"});
      return;
    }
    // The earlier one may be on a host that has vanished, so the later one stays.
    if (const Socket& earlier = guests_[claim.rank].socket) {
      tell(earlier,
           {News::refused,
            fmt::format("another process, at {}, has joined as {}; give each node its "
                        "own --node-rank",
                        guest.socket.remote().address, name_ranks(meeting_, {claim.rank}))});
    }
    guests_[claim.rank] = std::move(guest);
  }

  const Meeting& meeting_;
  Door door_;
  std::vector<Guest> guests_;  ///< By rank.
  std::string misfit_;
  bool changed_ = false;
};

Socket call_on_host(const Meeting& meeting, Claim claim, const Deadline& deadline,
                    std::string& obstacle) {
  std::vector<Endpoint> doors;
  try {
    doors = resolve(meeting.host == "localhost" ? "127.0.0.1" : meeting.host, meeting.port);
  } catch (const Error& error) {
    obstacle = error.what();  // A pod's name comes into being when the pod does.
  }
  for (const Endpoint& door : doors) {
    if (Socket socket = call(door, {meeting.token}, claim, deadline, obstacle)) return socket;
  }
  return {};
}

/// Waits with rank 0 for the others, and gives their addresses. Rank 0 may start late, or again.
std::string register_with_host(const Meeting& meeting, Claim claim, Socket& host) {
  const std::string where =
      fmt::format("{} at {} port {}", name_ranks(meeting, {0}), meeting.host, meeting.port);
  meeting.log.info("joining {}", where);
  Wait wait(meeting);
  wait.set_missing(where);
  for (const Deadline& deadline = wait.deadline(); !deadline.passed(); deadline.nap()) {
    std::string obstacle;
    host = call_on_host(meeting, claim, deadline, obstacle);
    if (!host) {
      if (!deadline.passed()) wait.set_missing(fmt::format("{} ({})", where, obstacle));
      continue;
    }
    while (const std::optional<News> news = hear(host, deadline)) {
      if (news->kind == News::complete) return news->text;
      if (news->kind == News::refused) reject("{}", news->text);
      if (news->kind == News::given_up) fail("{}", news->text);
      wait.set_missing(news->text);
    }
  }
  fail("{}", wait.failure());
}

/// Connects the ranks after 0, all of which are waiting by now.
void connect_guests(const Meeting& meeting, const std::string& addresses, Socket listener,
                    std::vector<Socket>& sockets) {
  constexpr double kSecondsToConnect = 60;
  const Deadline deadline(std::min(meeting.timeout, kSecondsToConnect), meeting.poll);
  const auto key_of = [&](int rank) {
    return Key{meeting.token, fmt::format("{} {}", rank, addresses)};
  };
  std::istringstream lines(addresses);
  for (int rank = 1; rank < meeting.rank; ++rank) {
    Endpoint door;
    lines >> door.address >> door.port;
    // One that came by loopback is on rank 0's host.
    if (door.is_loopback() && !meeting.is_local()) door.address = sockets[0].remote().address;
    const Claim claim{meeting.rank, meeting.size};
    for (std::string obstacle;
         !(sockets[rank] = call(door, key_of(rank), claim, deadline, obstacle)); deadline.nap()) {
      if (!deadline.passed()) continue;
      fail("rank {} cannot reach {} at {} port {}: {}; let the nodes reach each other on any port",
           meeting.rank, name_ranks(meeting, {rank}), door.address, door.port, obstacle);
    }
  }
  Door door(std::move(listener), key_of(meeting.rank));
  for (int rank = meeting.rank + 1; rank < meeting.size; ++rank) {
    while (!sockets[rank]) {
      if (deadline.passed()) {
        fail(
            "{} has joined, but does not connect to rank {}; let the nodes reach each other on "
            "any port",
            name_ranks(meeting, {rank}), meeting.rank);
      }
      std::vector<pollfd> events = door.events();
      deadline.nap(events);
      for (Guest& guest : door.admit()) sockets.at(guest.claim.rank) = std::move(guest.socket);
    }
  }
}

}  // namespace

bool Meeting::is_local() const {
  const std::optional<Endpoint> given = parse_endpoint(host, port);
  return given ? given->is_loopback() : host == "localhost";
}

std::vector<Socket> meet(const Meeting& meeting) {
  if (meeting.rank == 0) return Reception(meeting).run();
  Socket listener = listen_on(meeting, 0);
  // The kernel may pick the very port that rank 0 is about to take.
  if (listener.local().port == meeting.port) listener = listen_on(meeting, 0);
  std::vector<Socket> sockets(meeting.size);
  const std::string addresses =
      register_with_host(meeting, {meeting.rank, meeting.size, listener.local().port}, sockets[0]);
  connect_guests(meeting, addresses, std::move(listener), sockets);
  return sockets;
}

}  // namespace lockstep
