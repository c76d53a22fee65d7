#pragma once

namespace lockstep {

/// A job's ranks, as a pipeline's stages of `width` consecutive ranks each. The stages run against
/// the ranks' order, which puts rank 0 in the last one, where the logits are.
struct Mesh {
  int stages = 1;
  int width = 1;

  int ranks() const { return stages * width; }
  int stage_of(int rank) const { return stages - 1 - rank / width; }
  /// Whether it is the first of its stage, and so talks to the other stages.
  bool leads(int rank) const { return rank % width == 0; }
};

}  // namespace lockstep
