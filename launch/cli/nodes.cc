#include "launch/cli/nodes.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "core/fail.h"
#include "launch/cli/node_ranks.h"

namespace lockstep::cli {
namespace {

constexpr int kMostRanks = 4096;
constexpr int kLastPort = 65535;
/// torchrun's own store holds MASTER_PORT, and the ports next to it are often other jobs'.
constexpr int kPortsFromTorchrun = 1000;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::optional<int> number_in(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty()) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < 0) {
    reject("{} is \"{}\", but must be a whole number", name, text);
  }
  return number;
}

bool stands_alone() { return variable("LOCKSTEP_STANDALONE") == "1"; }

/// Many other things set RANK and WORLD_SIZE, so those alone prove nothing.
bool under_torchrun() {
  return !stands_alone() && std::getenv("TORCHELASTIC_RUN_ID") && number_in("RANK") &&
         number_in("WORLD_SIZE") > 1;
}

Place place_under_torchrun(const NodeFlags& flags) {
  if (flags.nnodes || flags.node_rank) {
    reject("torchrun starts every rank, so give --nnodes and --node-rank to it, not to lockstep");
  }
  Rendezvous meeting{
      .rank = *number_in("RANK"), .world_size = *number_in("WORLD_SIZE"), .timeout = flags.timeout};
  if (!flags.master_addr.empty()) {
    meeting.master_addr = flags.master_addr;
  } else if (number_in("LOCAL_WORLD_SIZE") != meeting.world_size) {
    meeting.master_addr = variable("MASTER_ADDR");
  }
  if (flags.master_port) {
    meeting.master_port = *flags.master_port;
  } else if (const std::optional<int> store = number_in("MASTER_PORT")) {
    const bool fits = *store <= kLastPort - kPortsFromTorchrun;
    meeting.master_port = *store + (fits ? kPortsFromTorchrun : -kPortsFromTorchrun);
  }
  return {meeting};
}

/// An MPI launcher inside a pod comes before the pod's own place.
void add_leader_worker_set(NodeFlags& flags) {
  if (stands_alone() || (!flags.nnodes && Launch::read().size > 1)) return;
  if (!flags.nnodes) flags.nnodes = number_in("LWS_GROUP_SIZE");
  if (flags.nnodes.value_or(1) <= 1) return;
  if (!flags.node_rank) flags.node_rank = number_in("LWS_WORKER_INDEX");
  if (flags.master_addr.empty()) flags.master_addr = variable("LWS_LEADER_ADDRESS");
}

int count_ranks(const EngineOptions& engine, int nodes) {
  const int64_t stages = std::max(engine.pipeline_parallel_size, 1);
  const int64_t width =
      engine.tensor_parallel_size > 0 ? engine.tensor_parallel_size : (nodes + stages - 1) / stages;
  if (stages * width < nodes) {
    reject("-tp {} with -pp {} is {} rank(s) for {} nodes; they count the whole job, so raise one",
           width, stages, stages * width, nodes);
  }
  if (stages * width > kMostRanks) {
    reject("the job would have {} ranks, but the limit is {}", stages * width, kMostRanks);
  }
  return static_cast<int>(stages * width);
}

}  // namespace

Launch read_launch() {
  if (!under_torchrun()) return Launch::read();
  return {.rank = *number_in("RANK"), .size = *number_in("WORLD_SIZE")};
}

bool may_have_place(std::span<const std::string> arguments) {
  const auto names_nodes = [](std::string_view word) {
    return word.starts_with("--nn") || word.starts_with("--node") || word == "-r";
  };
  return under_torchrun() || std::ranges::any_of(arguments, names_nodes);
}

std::optional<Place> find_place(NodeFlags flags, const EngineOptions& engine) {
  if (under_torchrun()) return place_under_torchrun(flags);
  add_leader_worker_set(flags);
  const int nodes = flags.nnodes.value_or(1);
  const int node = flags.node_rank.value_or(0);
  if (nodes < 1) reject("--nnodes is {}, but must be 1 or more", nodes);
  if (node < 0 || node >= nodes) {
    reject("--node-rank is {}, but with --nnodes {} it must be from 0 to {}", node, nodes,
           nodes - 1);
  }
  if (nodes == 1 && flags.master_addr.empty()) return std::nullopt;
  const int ranks = count_ranks(engine, nodes);
  if (ranks == 1) return std::nullopt;

  Rendezvous meeting{.world_size = ranks, .timeout = flags.timeout};
  if (nodes > 1 && !flags.master_addr.empty()) meeting.master_addr = flags.master_addr;
  meeting.master_port = flags.master_port.value_or(meeting.master_port);
  for (int each = 0; each < nodes; ++each) {
    if (each == node) meeting.rank = static_cast<int>(meeting.nodes.size());
    meeting.nodes.insert(meeting.nodes.end(), ranks / nodes + (each < ranks % nodes), each);
  }
  const auto own = static_cast<int>(std::ranges::count(meeting.nodes, node));
  const int index = NodeRanks::index();
  if (index == 0) return Place{.rendezvous = meeting, .children = own - 1};
  meeting.rank += index;
  return Place{.rendezvous = meeting, .is_child = true};
}

}  // namespace lockstep::cli
