#pragma once

// What the engine asks `lockstep-trials`, and what that finds. Both travel and are cached as text.

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cuda/choices.h"
#include "kernels/layer_args.h"
#include "kernels/matrix_source.h"

namespace lockstep::trials {

/// What a decode step does to heads on their way to attention. See `RotateAndCacheArgs`.
struct Rotation {
  bool happens = false;
  int pairs = 0;
  bool caches = false;  ///< False in a layer that reads another's cache.
  bool norms = false;
  bool norms_span_heads = false;
  bool value_norm = false;
  float query_growth = 0;
};

/// One shape of one operation. The fields that the operation has no use for stay 0.
struct Problem {
  Operation operation = Operation::product;
  std::array<Ranking, kRowClasses> candidates{};
  int most_rows = 0;

  // Products and experts. An expert's matrices are `outputs` wide, and a sum's rows `inputs`.
  int inputs = 0;
  int outputs = 0;
  int unit = 0;
  int first_input = 0;
  WeightForm form;
  bool fp8_activations = false;
  bool bias = false;
  DType out_type = DType::float32;
  float softcap = 0;

  int experts = 0;
  int per_token = 0;
  bool gated = false;
  Activation activation = Activation::silu;
  float swiglu_limit = 0;
  WeightForm down_form;

  HeadLayout heads;
  DType cache_type = DType::float32;
  int block_size = 0;
  bool keys_are_values = false;
  int most_keys = 0;
  int window_left = 0;
  int window_right = 0;
  int bias_radius = 0;
  bool alibi = false;
  bool sinks = false;
  Rotation rotation;

  /// The candidates of all row classes, once each. The plain one is the reference, and not one.
  std::vector<Implementation> contenders() const;
  void drop(Implementation which);
};

std::string to_line(const Problem& problem);
Problem parse_problem(const std::string& line);

/// How one implementation did on one problem.
struct Finding {
  Implementation which = Implementation::none;
  std::array<double, kRowClasses> seconds{};  ///< A mean. 0 where it took no arguments.
  bool faulty = false;
  std::string reason;  ///< Of the fault, or else of declining.
};

std::string to_line(const Finding& finding);
Finding parse_finding(const std::string& line);

/// The program's arguments, by their place. The problems follow.
enum TrialArgument {
  kModuleArgument = 1,
  kLibrariesArgument,  ///< To load first, a line each.
  kVersionsArgument,   ///< What the module must then report.
  kDeviceArgument,
  kTypeArgument,
  kFixedArgument,
  kGraphsArgument,
  kRankArgument,
  kRanksArgument,
  kAddressArgument,  ///< Where the ranks' programs meet, in hexadecimal. Rank 0's makes it up.
  kFirstProblemArgument
};

/// Libraries may print too, so the program's own lines start with one of these.
namespace says {
inline constexpr std::string_view kAddress = "@address ";
inline constexpr std::string_view kPreparing = "@preparing";
inline constexpr std::string_view kTrying = "@trying ";  ///< And an implementation's number.
inline constexpr std::string_view kFound = "@found ";    ///< After a faulty one, it ends.
inline constexpr std::string_view kSolved = "@solved";
}  // namespace says

}  // namespace lockstep::trials
