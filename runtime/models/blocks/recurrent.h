#pragma once

#include <array>

#include "runtime/models/blocks/block.h"
#include "runtime/models/blocks/lora.h"
#include "runtime/models/blocks/recurrent_spec.h"

namespace lockstep {

/// Projects, convolves, scans, and then gates and normalises. Value heads are dealt out as query
/// heads are, and a rank holds the key heads that they use.
class Recurrent : public Block {
 public:
  void load(const WeightLoader& loader) override;
  Rows mix(const BlockStep& step, const Rows& normed) const final;
  void project(const BlockStep& step, const Rows& mixed, const Rows& sum,
               bool accumulates) const final {
    apply_partial_adapted(step, out_, mixed, sum, accumulates);
  }

 protected:
  Recurrent(const RecurrentSpec& spec, const BlockSite& site, StateRule rule);

  std::string name(std::string_view tensor) const;
  /// `in` gives this rank's queries, keys, values and output gates, and `gates` the scan's.
  void declare_inputs(std::vector<Segment> in, std::vector<Segment> gates, bool bias);
  /// `parts` are the rank's queries, keys and values among the stored channels.
  void load_convolution(const WeightLoader& loader, const std::array<Range, 3>& parts, bool bias);
  std::vector<float> of_own_heads(const WeightLoader& loader, std::string_view tensor) const;

  /// Over all ranks.
  int key_width() const { return spec_.key_heads * spec_.key_dim; }
  int value_width() const { return spec_.value_heads * spec_.value_dim; }
  /// This rank's part of the keys, or of the values, if those begin at `first`.
  Range keys_from(int first) const;
  Range values_from(int first) const;

  HeadShard shard_;
  ScanArgs scan_;  ///< As far as it is the same in every step.
  DeviceVector norm_weight_;

 private:
  const RecurrentSpec& spec_;
  int heads_per_norm_;
  bool norms_span_ranks_ = false;
  Linear in_;
  Linear gates_;
  Linear out_;
  DeviceVector conv_weights_;
  DeviceVector conv_bias_;
  DeviceVector step_bias_;
  DeviceVector rate_;
  ScratchRows qkv_;
  ScratchRows gate_rows_;
  ScratchRows squares_;
};

}  // namespace lockstep
