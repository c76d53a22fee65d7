#pragma once

// A process's place in a job that no MPI launcher has started.

#include <lockstep/options.h>
#include <lockstep/rendezvous.h>

#include <optional>
#include <span>
#include <string>

namespace lockstep::cli {

struct NodeFlags {
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  std::string master_addr;
  std::optional<int> master_port;
  double timeout = 600;
};

struct Place {
  Rendezvous rendezvous;
  int children = 0;  ///< The node's other ranks, which this process is to start.
  bool is_child = false;
};

/// As `Launch::read`, but torchrun counts as a launcher too.
Launch read_launch();

/// Whether the flags must be parsed before it is known how this process meets the others.
bool may_have_place(std::span<const std::string> arguments);

/// From the flags, or else torchrun's or a LeaderWorkerSet's variables. Nothing if none gives one.
std::optional<Place> find_place(NodeFlags flags, const EngineOptions& engine);

}  // namespace lockstep::cli
