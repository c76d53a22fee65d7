#pragma once

// A host's tensors become a safetensors file in memory, so that they load as a folder's do.

#include <lockstep/engine.h>

#include <memory>
#include <span>
#include <string>

#include "core/checkpoint/safetensors.h"
#include "core/descriptor.h"
#include "parallel/transport/communicator.h"

namespace lockstep {

/// A file that is on no disk, and goes with its last user.
class TensorFile {
 public:
  /// A copy of the tensors. Throws if one of them cannot be a weight.
  explicit TensorFile(std::span<const NamedTensor> tensors);
  /// An empty one.
  explicit TensorFile(std::string name);

  /// Only the copies of one update share it.
  const std::string& name() const { return name_; }
  const Descriptor& file() const { return *file_; }
  /// Where other processes of this host may be able to open it.
  std::string path() const;

 private:
  std::string name_;
  std::unique_ptr<Descriptor> file_;
};

/// Gives rank 0's tensors to all ranks, which call this together; the others pass null. Ranks on
/// one host share a copy where they can.
std::shared_ptr<const Checkpoint> share_tensors(Communicator& host, const TensorFile* tensors);

}  // namespace lockstep
