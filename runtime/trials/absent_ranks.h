#pragma once

#include <string>

#include "parallel/transport/communicator.h"

namespace lockstep::trials {

/// A rank's place in its job, where the others cannot be reached. Its collectives do nothing.
class AbsentRanks final : public Communicator {
 public:
  AbsentRanks(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void all_reduce(void* /*data*/, size_t /*count*/, DType /*type*/) override {}
  void gather(const void* /*from*/, void* /*to*/, size_t /*bytes*/) override {}
  void broadcast(void* /*data*/, size_t /*bytes*/) override {}
  void abort(const std::string& /*reason*/) noexcept override {}
  double seconds() const override { return 0; }

 private:
  int rank_;
  int size_;
};

}  // namespace lockstep::trials
