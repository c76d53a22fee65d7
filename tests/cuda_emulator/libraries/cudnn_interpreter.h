#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "kernels/cuda/cudnn/headers.h"

namespace lockstep::emulator {

inline constexpr int64_t kCudnnWorkspaceBytes = 1024;

/// A descriptor's attributes.
struct Described {
  using Name = cudnnBackendAttributeName_t;

  explicit Described(cudnnBackendDescriptorType_t of_type) : type(of_type) {}
  int64_t number(Name name, size_t index = 0) const { return numbers.at(name).at(index); }
  const Described& part(Name name) const { return *parts.at(name).front(); }

  cudnnBackendDescriptorType_t type;
  bool finished = false;
  std::map<Name, std::vector<int64_t>> numbers;
  std::map<Name, std::vector<std::shared_ptr<const Described>>> parts;
};

/// The work of running a graph's operations one by one on the pack's tensors, with each result too
/// large by the share `error`. It takes the operations that attention is made of.
std::function<void()> bind_cudnn_graph(const Described& graph, const Described& pack, int device,
                                       float error);

}  // namespace lockstep::emulator
